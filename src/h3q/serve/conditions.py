"""From the protocols' keyframes and references to h3q's media options."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from h3q import spec
from h3q.errors import H3QError
from h3q.option_types import choice, number, whole_number
from h3q.options import reject_unknown
from h3q.serve import clips
from h3q.serve.intake import MediaIntake
from h3q.serve.options import as_list, as_number

log = logging.getLogger(__name__)

TASKS = ("t2va", "fl2va", "ref2va")
REFERENCE_OPTIONS = {"image": "ref_images", "video": "ref_videos", "audio": "ref_audios"}
KEYFRAME_OPTIONS = {0: "init_img", -1: "end_img"}

_UPLOAD_FIELDS = ("input_reference", "input_references")
_TYPED_FIELDS = {"image_reference": "image", "video_reference": "video", "audio_reference": "audio"}
_FRAME = whole_number(-spec.MAX_FRAMES, spec.MAX_FRAMES)
_START = number(0, 86400)

FIELDS = ("task", "conditions", *_UPLOAD_FIELDS, *_TYPED_FIELDS, "frame_indices", "start_time_seconds")


@dataclass
class _Condition:
    name: str  # of its copy
    kind: str
    frame: int | None = None  # None for a reference


def add_conditions_(options: dict[str, Any], fields: dict[str, Any], intake: MediaIntake) -> None:
    """Take in the media of either protocol, add it to the options, and check it against the task."""
    task = choice(*TASKS).check("task", fields["task"]) if "task" in fields else None
    conditions = [_json_condition(item, intake) for item in as_list("conditions", fields.get("conditions"))]
    conditions += _form_conditions(fields, task, intake)

    references = [condition for condition in conditions if condition.frame is None]
    for reference in references:
        options.setdefault(REFERENCE_OPTIONS[reference.kind], []).append(reference.name)
    kinds = [reference.kind for reference in references]
    if kinds != sorted(kinds, key=list(REFERENCE_OPTIONS).index):
        log.warning("the references are shown to the model as images, then videos, then audio")

    for condition in conditions:
        if condition.frame is not None:
            _add_keyframe(options, condition.frame, condition.name)
    if task and task != _task_of(options):
        raise H3QError(f"the task is {task}, but the media that is given makes it {_task_of(options)}. Change one.")


def _has_references(options: dict[str, Any]) -> bool:
    return any(options.get(name) for name in REFERENCE_OPTIONS.values())


def _task_of(options: dict[str, Any]) -> str:
    if _has_references(options):
        return "ref2va"
    return "fl2va" if options.keys() & KEYFRAME_OPTIONS.values() else "t2va"


def _add_keyframe(options: dict[str, Any], frame: int, name: str) -> None:
    """Add a first or last frame. Beside references, or at any other frame, it is a guide."""
    if _has_references(options) or frame not in KEYFRAME_OPTIONS:
        options.setdefault("guides", []).append([frame, name])
    elif options.setdefault(KEYFRAME_OPTIONS[frame], name) != name:
        raise H3QError(f"two keyframes are given for frame {frame}. Give one for 0, and one for -1.")


def _json_condition(item: Any, intake: MediaIntake) -> _Condition:
    """Take in one of SGLang's ``conditions``."""
    if not isinstance(item, dict):
        raise H3QError('a condition is not an object. Give such as {"type": "image", "role": "reference", "uri": ...}.')
    reject_unknown("a condition", item, ("type", "uri", "role", "frame_index", "start_time_seconds"))
    role = choice("keyframe", "reference").check("a condition's role", item.get("role"))
    kinds = ("image",) if role == "keyframe" else (*REFERENCE_OPTIONS, "video_audio")
    kind = choice(*kinds).check(f"a {role}'s type", item.get("type"))
    frame = item.get("frame_index")
    if role == "keyframe":
        frame = _FRAME.check("a keyframe's frame index", as_number(frame))
    elif frame is not None:
        raise H3QError("a reference has a frame_index, which is for keyframes. Leave it out, or change its role.")

    name = intake.take(f"the {role} {kind}", item.get("uri"))
    path = intake.folder / name
    if kind == "video_audio" and not clips.audio_seconds(path):
        raise H3QError(f"{path} has no sound that can be decoded. Give one that has, or make its type video.")
    kind = kind.removesuffix("_audio")
    _skip_start(path, kind, item.get("start_time_seconds"))
    return _Condition(name, kind, frame)


def _form_conditions(fields: dict[str, Any], task: str | None, intake: MediaIntake) -> list[_Condition]:
    """Take in vLLM-Omni's references. Images alone are keyframes, unless the task is ref2va."""
    conditions = []
    for field in (*_UPLOAD_FIELDS, *_TYPED_FIELDS):
        for item in as_list(field, fields.get(field)):
            name = intake.take(field, _source_of(field, item))
            conditions.append(_Condition(name, _TYPED_FIELDS.get(field) or clips.kind_of(intake.folder / name)))
    conditions.sort(key=lambda condition: list(REFERENCE_OPTIONS).index(condition.kind))

    videos = [condition for condition in conditions if condition.kind == "video"]
    starts = as_list("start_time_seconds", fields.get("start_time_seconds"))
    if starts and len(starts) != len(videos):
        raise H3QError(f"start_time_seconds has {len(starts)} values for {len(videos)} videos. Give one for each.")
    for video, start in zip(videos, starts, strict=False):
        _skip_start(intake.folder / video.name, "video", start)

    frames = as_list("frame_indices", fields.get("frame_indices"))
    only_images = all(condition.kind == "image" for condition in conditions)
    if frames or (task != "ref2va" and only_images):
        frames = frames or list(KEYFRAME_OPTIONS)[: len(conditions)]
        if len(frames) != len(conditions) or not only_images:
            raise H3QError("keyframes are one or two images, with frame_indices to match. For more, give task ref2va.")
        for condition, frame in zip(conditions, frames, strict=True):
            condition.frame = _FRAME.check("frame indices", as_number(frame))
    return conditions


def _source_of(field: str, item: Any) -> Any:
    """Return the URI in an object such as ``{"image_url": URI}``, and anything else as it is."""
    if not isinstance(item, dict):
        return item
    reject_unknown(field, item, ("image_url", "video_url", "audio_url", "url"))
    if len(item) != 1:
        raise H3QError(f"an object in {field} has {len(item)} URLs. Give one, or a list of objects.")
    [source] = item.values()
    return source.get("url") if isinstance(source, dict) else source


def _skip_start(path: Path, kind: str, start: Any) -> None:
    if start is None or not _START.check("start time seconds", as_number(start)):
        return
    if kind != "video":
        raise H3QError(f"{path} has start_time_seconds, which is for videos. Leave it out.")
    clips.skip_start_(path, as_number(start))
