"""HEIC photos, and what Pillow leaves out of AVIF, which shares their container."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from h3q.errors import H3QError
from h3q.media.color import UNSPECIFIED, ColorTags, apply_icc_profile, flatten, to_sdr
from h3q.media.container import opened
from h3q.media.limits import check_shape
from h3q.media.notices import Notices
from h3q.media.render import EXACT_SCALING, WITHOUT_CURVE_TAGS, filter_graph

_HEIF_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"}
_AVIF_BRANDS = {b"avif", b"avis"}
_HEADER_BYTES = 2**16


def file_brands(path: Path) -> set[bytes]:
    """Return the formats that an ISO media file claims to follow. Other files have none."""
    with path.open("rb") as file:
        head = file.read(256)
    if head[4:8] != b"ftyp":
        return set()
    box = head[: int.from_bytes(head[:4])]
    return {box[start : start + 4] for start in range(8, len(box), 4)}


def is_heic(path: Path) -> bool:
    """Return whether a file is a HEIF image other than AVIF, whatever its name."""
    brands = file_brands(path)
    return bool(brands & _HEIF_BRANDS) and not brands & _AVIF_BRANDS


def load_heic(path: Path, notices: Notices) -> Image.Image:
    """Return a HEIC file's primary image in sRGB.

    libheif turns it upright by the container's own fields. The EXIF orientation only repeats those.
    """
    try:
        import pillow_heif
    except ImportError:
        raise H3QError(f"{path} is a HEIC photo. Run `pip install pillow-heif`, or export it as a JPEG.") from None
    file = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
    check_shape(path, *file.size)
    if len(file) > 1:
        notices.warn("holds several images, and only the primary one is used")
    pixels = _rgb_or_rgba(file)
    nclx = file.info.get("nclx_profile") or {}
    tags = ColorTags(nclx.get("color_primaries", UNSPECIFIED), nclx.get("transfer_characteristics", UNSPECIFIED))
    profile = file.info.get("icc_profile")
    if tags.is_hdr or (tags.needs_conversion and not profile):
        return flatten(to_sdr(pixels, tags, is_video=False), notices)
    if pixels.dtype != np.uint8:
        pixels = np.rint(pixels / np.float32(257)).astype(np.uint8)
    image = Image.fromarray(pixels)
    if profile:
        image = apply_icc_profile(image, profile, notices)
    return flatten(image, notices)


def _rgb_or_rgba(file: Any) -> NDArray[Any]:
    """Return a HEIF image's pixels over the full range of 8 or 16 bits, with straight alpha."""
    width, height = file.size
    pixels = np.asarray(file)[:height, :width]
    if pixels.ndim == 2:
        pixels = pixels[..., None].repeat(3, axis=2)
    if pixels.dtype != np.uint8:  # 10 or 12 bits, shifted to the top of 16
        pixels = pixels | (pixels >> file.info["bit_depth"])
    if file.premultiplied_alpha:
        top = np.iinfo(pixels.dtype).max
        alpha = pixels[..., 3:]
        colors = np.rint(pixels[..., :3] * np.float32(top) / np.maximum(alpha, 1)).clip(0, top)
        pixels = np.dstack([colors.astype(pixels.dtype), alpha])
    return pixels


def avif_color_tags(path: Path) -> ColorTags:
    """Return the primaries and transfer curve of an AVIF file's first image."""
    with path.open("rb") as file:
        colr_box = re.search(rb"colrnclx\0(.)\0(.)", file.read(_HEADER_BYTES), re.DOTALL)
    if colr_box:  # it overrides the tags in the AV1 stream
        return ColorTags(ord(colr_box[1]), ord(colr_box[2]))
    with opened(path) as container:
        codec = container.streams.video[0].codec_context
        return ColorTags(codec.color_primaries, codec.color_trc)


def avif_in_16_bits(path: Path, size: tuple[int, int]) -> NDArray[Any] | None:
    """Return an AVIF file's RGB values as stored, since Pillow's 8 bits are too coarse for HDR.

    A file of several parts, such as tiles or an alpha plane, gives None: only Pillow puts those together.
    """
    with opened(path) as container:
        if len(container.streams.video) != 1:
            return None
        frame = next(container.decode(video=0), None)
        if frame is None or (frame.width, frame.height) != size:
            return None
        graph = filter_graph(
            frame, [("setparams", WITHOUT_CURVE_TAGS), ("scale", EXACT_SCALING), ("format", "rgb48le")]
        )
        graph.push(frame)
        return np.asarray(graph.pull().to_ndarray())
