"""Encoding a PNG on several threads. With its one, Pillow takes nearly as long as a GPU takes to make the image."""

import struct
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_EIGHT_BIT_RGB = bytes((8, 2, 0, 0, 0))  # the depth, the colour type, and the usual methods
_ZLIB_HEADER = b"\x78\x01"
_EMPTY_LAST_BLOCK = b"\x03\x00"
_UP_FILTER = 2  # each byte less the one above it
_STRIP_ROWS = 64  # fixed, so that the file doesn't depend on the number of threads


def encode_png(image: Image.Image | np.ndarray, texts: Mapping[str, str]) -> bytes:
    """Return the contents of a PNG file for an RGB image, with some ASCII texts by name."""
    pixels = np.asarray(image)
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((1, 0), (0, 0)))  # the filter sees zeros above the first
    with ThreadPoolExecutor() as pool:
        strips = list(pool.map(_filtered, (rows[top : top + _STRIP_ROWS + 1] for top in range(0, height, _STRIP_ROWS))))
        deflated = pool.map(_deflated, strips)
        checksum = zlib.adler32(b"")
        for strip in strips:
            checksum = zlib.adler32(strip, checksum)
        data = b"".join((_ZLIB_HEADER, *deflated, _EMPTY_LAST_BLOCK, checksum.to_bytes(4)))
    header = _chunk(b"IHDR", struct.pack(">II", width, height) + _EIGHT_BIT_RGB)
    notes = (_chunk(b"zTXt", name.encode() + b"\0\0" + zlib.compress(text.encode())) for name, text in texts.items())
    return b"".join((_SIGNATURE, header, *notes, _chunk(b"IDAT", data), _chunk(b"IEND", b"")))


def _filtered(rows: np.ndarray) -> bytes:
    """Return all but the first of some rows, filtered, and each led by its filter's number."""
    return np.pad(rows[1:] - rows[:-1], ((0, 0), (1, 0)), constant_values=_UP_FILTER).tobytes()


def _deflated(strip: bytes) -> bytes:
    """Return deflate blocks that end on a whole byte, so that the next strip's can follow them."""
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
    return compressor.compress(strip) + compressor.flush(zlib.Z_SYNC_FLUSH)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return b"".join((len(data).to_bytes(4), kind, data, zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)))
