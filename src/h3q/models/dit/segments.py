"""Reading the packed sequence's structure from its positions, which is all that diffusers passes to a transformer."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from h3q.errors import H3QError
from h3q.kernels.routing import Segment

_FRAME_SPANS = tuple(5 / 3 * frames for frames in (1, 4, 4, 4, 4))  # how long a video's latent frames last, in turn
_SLACK = 0.1
_NOT_H3 = "sparse attention and the cache need rows in H3's order, which ends with the audio and a grid of video."


def packed_segments(position_ids: Tensor, video_indices: Tensor, audio_indices: Tensor) -> list[Segment]:
    """The text, then the keyframes together or each reference, then the audio and the video that are generated."""
    positions, kinds = position_ids.cpu(), torch.zeros(len(position_ids), dtype=torch.int8, device="cpu")
    kinds[video_indices.cpu()], kinds[audio_indices.cpu()] = 1, 2
    *prefix, video = _runs(kinds, 0)
    if not prefix or kinds[[prefix[-1].start, video.start]].tolist() != [2, 1]:
        raise H3QError(_NOT_H3)
    segments: list[Segment] = []
    for rows in prefix:
        part = positions[rows.start : rows.stop]
        segments += ([Segment(rows)], _videos(part, rows.start), _sounds(part[:, 0], rows.start))[kinds[rows.start]]

    # Keyframes share the generated video's times, where references come before it. Neither is tiled if it is a picture.
    begins, merged = positions[video.start, 0] - _SLACK, list[Segment]()
    for before, (rows, grid) in pairwise([Segment(range(0)), *segments]):
        if grid and before.grid and positions[before.rows.start, 0] > begins:
            merged[-1] = Segment(range(merged[-1].rows.start, rows.stop))
        else:
            merged.append(Segment(rows, grid if grid and grid[0] > 1 and positions[rows.start, 0] < begins else None))
    return [*merged, _video(positions[video.start :], video.start)]


def _runs(values: Tensor, first: int) -> list[range]:
    ends = values.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    return [range(first + start, first + stop) for start, stop in pairwise([0, *ends])]


def _videos(positions: Tensor, first: int) -> Iterator[Segment]:
    frames, start = _runs(positions[:, 0], 0), 0
    times = positions[[frame.start for frame in frames], 0].tolist()
    while start < len(frames):
        frame, count = frames[start], 1
        while (i := start + count) < len(frames) and len(frames[i]) == len(frame):
            if abs(times[i] - times[i - 1] - _FRAME_SPANS[(count - 1) % len(_FRAME_SPANS)]) > _SLACK:
                break
            count += 1
        count -= count % 5 == 3  # a video has 5k+2 frames, and the next reference begins just where another would
        yield _video(positions[frame.start : frames[start + count - 1].stop], first + frame.start)
        start += count


def _video(positions: Tensor, first: int) -> Segment:
    frames, height, width = (len(axis.unique()) for axis in positions.T)
    if frames * height * width != len(positions):
        raise H3QError(_NOT_H3)
    return Segment(range(first, first + len(positions)), (frames, height, width))


def _sounds(times: Tensor, first: int) -> Iterator[Segment]:
    """Each goes through its times twice, for the left side and then the right."""
    start = 0
    for turn in ((times[1:] <= times[:-1]).nonzero()[:, 0] + 1).tolist():
        if turn > start:
            stop = min(2 * turn - start, len(times))
            yield Segment(range(first + start, first + stop))
            start = stop
    if start < len(times):
        yield Segment(range(first + start, first + len(times)))
