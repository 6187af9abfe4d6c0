"""Turning a decoded video frame into the upright RGB image that a player would show."""

import math
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av
from PIL import Image

from h3q.errors import H3QError
from h3q.media.color import BT709, BT2020, UNSPECIFIED, ColorTags, apply_icc_profile, flatten, to_sdr
from h3q.media.limits import MAX_VIDEO_PIXELS, check_pixels, check_shape
from h3q.media.notices import Notices

Size = tuple[int, int]  # width, height

# Arguments of FFmpeg's setparams and scale filters. The scale filter refuses some primaries and transfer curves.
WITHOUT_CURVE_TAGS = "color_primaries=unknown:color_trc=unknown"
EXACT_SCALING = "flags=lanczos+accurate_rnd+full_chroma_int"
# At a frame's own size. Interpolated chroma bleeds and rings at edges, which HDR's curves then magnify.
_REPEATED_CHROMA = "flags=neighbor+accurate_rnd+full_chroma_int"

# YUV matrices, by their code points in ITU-T H.273.
_BT601 = 6
_SUPPORTED_MATRICES = {BT709, 4, 5, _BT601, 7, BT2020}
_BT2020_CONSTANT_LUMINANCE = 10
_UNSUPPORTED_MATRICES = {8: "YCgCo", 14: "ICtCp", 15: "Dolby Vision profile 5"}
_FULL_RANGE = 2
_SIDE_DATA = ("DISPLAYMATRIX", "ICC_PROFILE", "DOVI_RPU_BUFFER", "DOVI_METADATA")


class Orientation(NamedTuple):
    """The steps, in order, that make a stored frame upright."""

    transposes: bool = False
    mirrors: bool = False
    flips: bool = False

    @staticmethod
    def of_matrix(a: float, b: float, c: float, d: float) -> "Orientation":
        """Return the nearest to a display matrix, which shows the stored point (x, y) at (ax + cy, bx + dy)."""
        if abs(b) + abs(c) > abs(a) + abs(d):
            return Orientation(transposes=True, mirrors=c < 0, flips=b < 0)
        return Orientation(transposes=False, mirrors=a < 0, flips=d < 0)

    def apply(self, image: Image.Image) -> Image.Image:
        if self.transposes:
            image = image.transpose(Image.Transpose.TRANSPOSE)
        if self.mirrors:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.flips:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image


@dataclass(frozen=True)
class FrameFormat:
    """How a stretch of frames is to be shown, from their own tags and their track's."""

    displayed_size: tuple[float, float]  # upright, in square pixels
    orientation: Orientation
    yuv_matrix: int | None  # None for frames that aren't YUV
    is_full_range: bool
    tags: ColorTags
    icc_profile: bytes | None
    has_alpha: bool

    @staticmethod
    def of(frame: Any, codec: Any, pixel_aspect: float, notices: Notices) -> "FrameFormat":
        """Describe a frame, or refuse it if it can't be shown. ``codec`` supplies the tags that the frame lacks."""
        check_pixels(notices.path, frame.width, frame.height, MAX_VIDEO_PIXELS)
        side_data = _side_data(frame)
        orientation = _orientation(frame, side_data.get("DISPLAYMATRIX"), notices)
        width = frame.width * pixel_aspect
        displayed_size = (frame.height, width) if orientation.transposes else (width, frame.height)
        check_shape(notices.path, *displayed_size)
        tags = ColorTags(_tag(frame, codec, "color_primaries"), _tag(frame, codec, "color_trc"))
        matrix = None
        if not (frame.format.is_rgb or frame.format.has_palette):
            has_dolby_vision = "DOVI_RPU_BUFFER" in side_data or "DOVI_METADATA" in side_data
            matrix = _yuv_matrix(frame, _tag(frame, codec, "colorspace"), tags, has_dolby_vision, notices)
        return FrameFormat(
            displayed_size=displayed_size,
            orientation=orientation,
            yuv_matrix=matrix,
            is_full_range=(frame.color_range or codec.color_range) == _FULL_RANGE,
            tags=tags,
            icc_profile=side_data.get("ICC_PROFILE"),
            has_alpha=frame.format.has_palette or any(component.is_alpha for component in frame.format.components),
        )


class FrameRenderer:
    """Converts frames of one format. It uses FFmpeg's filters, since PyAV 16's ``to_ndarray`` ignores colour tags."""

    def __init__(self, frame_format: FrameFormat, notices: Notices) -> None:
        self._format = frame_format
        self._notices = notices
        self._graph: Any = None

    def render(self, frame: Any, final_size: Size) -> Image.Image:
        """Return a frame as an upright RGB image, for the caller to resize to ``final_size``."""
        if self._graph is None:
            self._graph = filter_graph(frame, self._filters(frame, final_size))
        self._graph.push(frame)
        pixels = self._graph.pull().to_ndarray()
        if self._format.tags.needs_conversion:
            image = to_sdr(pixels, self._format.tags, is_video=True)
        else:
            image = Image.fromarray(pixels)
            if self._format.icc_profile:
                image = apply_icc_profile(image, self._format.icc_profile, self._notices)
        return self._format.orientation.apply(flatten(image, self._notices))

    def _filters(self, frame: Any, final_size: Size) -> list[tuple[str, str]]:
        """Return the filters that give RGB values, with the frame's own primaries and transfer curve."""
        tags = WITHOUT_CURVE_TAGS
        if self._format.yuv_matrix is not None:
            tags += f":colorspace={self._format.yuv_matrix}"
        if self._format.is_full_range:
            tags += ":range=full"
        scaling = "flags=bilinear"
        pixel_format = "rgba" if self._format.has_alpha else "rgb24"
        if self._format.tags.needs_conversion:  # which takes 16 bits, and is slow on more pixels than will be kept
            width, height = final_size[::-1] if self._format.orientation.transposes else final_size
            scaling = _REPEATED_CHROMA
            if width < frame.width or height < frame.height:
                scaling = f"w={min(width, frame.width)}:h={min(height, frame.height)}:{EXACT_SCALING}"
            pixel_format = "rgba64le" if self._format.has_alpha else "rgb48le"
        return [("setparams", tags), ("scale", scaling), ("format", pixel_format)]


def filter_graph(frame: Any, filters: list[tuple[str, str]]) -> Any:
    """Return a chain of FFmpeg filters, given by name and arguments, for frames like this one."""
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base=str(frame.time_base or Fraction(1, 1000)),
        colorspace=str(frame.colorspace if frame.colorspace in _SUPPORTED_MATRICES else UNSPECIFIED),
        range=str(frame.color_range),
    )
    steps = [graph.add(name, arguments) for name, arguments in filters]
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    return graph


def _tag(frame: Any, codec: Any, name: str) -> int:
    """Return one of a frame's colour tags, or else its track's. PyAV 16 has some of them only on the track."""
    value = int(getattr(frame, name, UNSPECIFIED))
    return int(getattr(codec, name)) if value == UNSPECIFIED else value


def _side_data(frame: Any) -> dict[str, bytes]:
    """Return a frame's side data by name. The frame then lives until garbage collection, so ask about few frames."""
    try:
        found = {name: frame.side_data.get(name) for name in _SIDE_DATA}
    except ValueError:  # one is of a kind that this PyAV doesn't know
        return {}
    return {name: bytes(data) for name, data in found.items() if data is not None}


def _orientation(frame: Any, display_matrix: bytes | None, notices: Notices) -> Orientation:
    if display_matrix:
        a, b, _, c, d = struct.unpack_from("=5i", display_matrix)
    else:
        angle = math.radians(frame.rotation)  # anticlockwise
        a, b, c, d = math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)
    if min(abs(a), abs(b)) > 0.02 * max(abs(a), abs(b)):
        notices.warn("is meant to be shown at a slant, and is turned to the nearest right angle")
    return Orientation.of_matrix(a, b, c, d)


def _yuv_matrix(frame: Any, tagged: int, tags: ColorTags, has_dolby_vision: bool, notices: Notices) -> int:
    """Return the YUV matrix that a frame is tagged with, or else the one that players assume."""
    if tagged in _SUPPORTED_MATRICES:
        return tagged
    unsupported = _UNSUPPORTED_MATRICES.get(tagged)
    if has_dolby_vision and not tags.is_hdr:  # every other profile has a base layer with ordinary tags
        unsupported = "Dolby Vision profile 5"
    if unsupported:
        raise H3QError(
            f"{notices.path} stores its colours as {unsupported}, which h3q can't convert. "
            "Export it as SDR, HDR10 or HLG."
        )
    if tagged == _BT2020_CONSTANT_LUMINANCE or tags.primaries == BT2020 or tags.is_hdr:
        return BT2020
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    return BT709 if is_hd else _BT601
