"""From the protocols' ways of giving a size and a length to h3q's ``width``, ``height`` and ``video_frames``."""

import logging
import re
from pathlib import Path
from typing import Any

from h3q import spec
from h3q.arithmetic import round_up
from h3q.config import ClipConfig
from h3q.errors import H3QError
from h3q.media.image import load_image
from h3q.media.limits import MAX_SECONDS
from h3q.media.resize import Size, canvas_for
from h3q.option_types import number, whole_number
from h3q.options import reject_unknown
from h3q.serve.clips import audio_seconds
from h3q.serve.options import as_number, plain_value, structured

log = logging.getLogger(__name__)

_SHAPE_FIELDS = ("short_edge", "aspect_ratio")
_DURATION_FIELDS = ("duration_seconds", "duration")
_FRAME_FIELDS = ("num_frames", "video_frames")
FIELDS = ("target", "size", "width", "height", *_SHAPE_FIELDS, *_DURATION_FIELDS, *_FRAME_FIELDS, "seconds")

_FORM_DEFAULT_FRAMES = 209  # vLLM-Omni's, unless there are references
_SET_THE_CANVAS = ("continue_from", "init_video", "control_video", "from_clip")


def add_target_(
    options: dict[str, Any], fields: dict[str, Any], folder: Path, defaults: ClipConfig, *, is_form: bool
) -> None:
    """Add the size and length that a request asks for, or else the server's. Its media is in ``folder`` already."""
    target = structured("target", fields.get("target", {}))
    if not isinstance(target, dict):
        raise H3QError('target is not an object. Give such as {"short_edge": 768, "aspect_ratio": "16:9"}.')
    reject_unknown("target", target, (*_SHAPE_FIELDS, "duration_seconds"))
    target = {name: value for name, value in target.items() if value is not None}
    fields = fields | target
    if target.keys() & _SHAPE_FIELDS:
        fields.pop("size", None)

    sides = _given_sides(fields)
    if sides and not options.keys() & {*_SET_THE_CANVAS, "init_img", "end_img"}:  # whose shape gives the other side
        sides = dict(zip(("width", "height"), default_size(defaults), strict=True)) | sides
    options |= sides or _sides_from_shape(fields, options, folder, default_size(defaults))
    frames = _given_frames(fields)
    if frames is None and not options.keys() & _SET_THE_CANVAS:
        frames = defaults.video_frames or _default_frames(options, folder, is_form=is_form)
    if frames is not None:
        options["video_frames"] = frames


def default_size(defaults: ClipConfig) -> Size:
    """Return the canvas of a request that gives neither a size nor media with one."""
    width = round_up(defaults.width or spec.DEFAULT_WIDTH, spec.GRID)
    height = round_up(defaults.height or spec.DEFAULT_HEIGHT, spec.GRID)
    return width, height


def _given_sides(fields: dict[str, Any]) -> dict[str, int]:
    """Return the sides that are given in pixels, rounded down to the grid as vLLM-Omni does."""
    given = {}
    if fields.get("size", "auto") != "auto":
        match = re.fullmatch(r"([0-9]{1,9})[xX*]([0-9]{1,9})", str(fields["size"]))
        if match is None:
            raise H3QError(f"size is {repr(fields['size'])[:80]}. Give WIDTHxHEIGHT, such as 1344x768.")
        given = {"width": match[1], "height": match[2]}
    given |= {side: fields[side] for side in ("width", "height") if side in fields}

    sides = {}
    for side, value in given.items():
        asked = plain_value(side, value)
        sides[side] = max(spec.GRID, asked // spec.GRID * spec.GRID)
        if sides[side] != asked:
            log.warning("the %s of %d becomes %d, a multiple of %d", side, asked, sides[side], spec.GRID)
    return sides


def _sides_from_shape(fields: dict[str, Any], options: dict[str, Any], folder: Path, default: Size) -> dict[str, int]:
    """Return the canvas for a short edge and an aspect ratio, or nothing if a clip that is given sets it."""
    edge = whole_number(1, spec.MAX_SIDE).check("short edge", as_number(fields.get("short_edge", min(default))))
    ratio = fields.get("aspect_ratio", "auto")
    keyframe = options.get("init_img") or options.get("end_img")
    if ratio not in ("auto", "adaptive"):
        width, height = canvas_for(*_parse_ratio(ratio), edge)
    elif options.keys() & _SET_THE_CANVAS:
        if "short_edge" in fields:
            raise H3QError("short_edge can't be used with a clip that sets the size. Give width or height instead.")
        return {}
    elif keyframe:
        width, height = canvas_for(*load_image(folder / keyframe).size, edge)
    elif "short_edge" in fields:
        width, height = canvas_for(16, 9, edge)
    else:
        width, height = default
    return {"width": width, "height": height}


def _parse_ratio(ratio: Any) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]{0,3}):([1-9][0-9]{0,3})", str(ratio))
    if match is None:
        raise H3QError(f"aspect_ratio is {repr(ratio)[:80]}. Give auto, or whole numbers such as 16:9.")
    return int(match[1]), int(match[2])


def _given_frames(fields: dict[str, Any]) -> int | None:
    """Return the length from the first field that gives one, in the protocols' order of precedence."""
    for name in (*_DURATION_FIELDS, *_FRAME_FIELDS, "seconds"):
        if name not in fields:
            continue
        if name in _FRAME_FIELDS:
            return spec.round_frames_up(plain_value("video_frames", fields[name]))
        seconds = number(0.001, spec.MAX_FRAMES / spec.FPS).check(name, as_number(fields[name]))
        return _frames_in(seconds)
    return None


def _frames_in(seconds: float) -> int:
    return spec.round_frames_up(round(seconds * spec.FPS))


def _default_frames(options: dict[str, Any], folder: Path, *, is_form: bool) -> int | None:
    """Return the length that each protocol takes when none is given, or None for h3q's own."""
    clips = [*options.get("ref_videos", ()), *options.get("ref_audios", ())]
    if is_form:
        return None if clips or options.get("ref_images") else _FORM_DEFAULT_FRAMES
    lengths = [seconds for seconds in (audio_seconds(folder / name) for name in clips) if seconds]
    return _frames_in(min(lengths[0], MAX_SECONDS)) if len(lengths) == 1 else None
