"""Finding runs of zero bytes: exactly in a stored tensor, or quickly in a buffer that has just been read."""

from collections.abc import Iterator

from h3q.checkpoint.io.stored import Stored

SHORTEST_RUN = 256  # that either search can find
_WORD = 8
_GRAIN = 64  # a run is found by the whole grains in it, and then measured to the byte
_PIECE_BYTES = 2**24


def may_hold_run(buffer: memoryview, length: int) -> bool:
    """Return whether a buffer may hold all or part of a run of ``length`` zeros, going by a sample."""
    zeros = bytes(min(_GRAIN, len(buffer)))
    if buffer[:_GRAIN] == zeros or buffer[-_GRAIN:] == zeros:  # the run may go on in another read
        return True
    stride = length // _WORD - 1
    words = buffer[: len(buffer) // _WORD * _WORD].cast("B").cast("Q")
    samples = words[::stride].tolist()
    if all(samples):
        return False
    starts = (index * stride * _WORD for index, word in enumerate(samples) if not word)
    return any(buffer[start : start + _GRAIN] == zeros or buffer[start - _GRAIN : start] == zeros for start in starts)


def zero_runs(tensor: Stored, shortest: int) -> Iterator[range]:
    """Yield the byte ranges of a tensor that hold at least ``shortest`` zeros in a row."""
    current = range(0)
    for index, piece in enumerate(tensor.portable().pieces(_PIECE_BYTES)):
        offset = index * _PIECE_BYTES
        for start, stop in _runs_in(piece.read()):
            if offset + start <= current.stop:
                current = range(current.start, offset + stop)
                continue
            if len(current) >= shortest:
                yield current
            current = range(offset + start, offset + stop)
    if len(current) >= shortest:
        yield current


def _runs_in(data: bytearray) -> Iterator[tuple[int, int]]:
    """Yield, in order, the runs of zeros that fill a grain or touch an end of the data. They may overlap."""
    import numpy as np

    words = np.frombuffer(data, np.uint64, count=len(data) // _GRAIN * _GRAIN // _WORD)
    is_empty = words.reshape(-1, _GRAIN // _WORD).max(axis=1) == 0
    edges = np.flatnonzero(np.diff(is_empty, prepend=False, append=False)).reshape(-1, 2) * _GRAIN
    if not data[0]:
        yield 0, _leading_zeros(data[:_GRAIN])
    for start, stop in edges.tolist():
        before = data[max(0, start - _GRAIN) : start]
        after = data[stop : stop + _GRAIN]
        yield start - _leading_zeros(before[::-1]), stop + _leading_zeros(after)
    if not data[-1]:
        yield len(data) - _leading_zeros(data[-_GRAIN:][::-1]), len(data)


def _leading_zeros(data: bytearray) -> int:
    return len(data) - len(data.lstrip(b"\0"))
