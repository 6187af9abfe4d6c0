"""From a request's fields to ``generate``'s options.

SGLang's JSON fields, vLLM-Omni's form fields and h3q's own options are all taken in either kind of body. A field that
h3q can't honour is refused by name.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from h3q import config
from h3q.errors import H3QError
from h3q.media.clip_formats import FORMATS, PNG_SEQUENCE
from h3q.option_types import choice, whole_number
from h3q.options import option_names, reject_unknown, updated
from h3q.sampling.noise import CONDITION_TIMESTEP
from h3q.serve import conditions, target
from h3q.serve.intake import MediaIntake
from h3q.serve.loras import LoraFolder
from h3q.serve.options import MEDIA, PLAIN, as_number, map_media, media_value, plain_value, structured
from h3q.serve.settings import MAX_CLIPS, MODEL_NAME
from h3q.spec import FPS

log = logging.getLogger(__name__)

OUTPUT_FORMATS = tuple(suffix[1:] for suffix, clip_format in FORMATS.items() if clip_format is not PNG_SEQUENCE)
QUALITY_CACHES = {"lossless": 0.0, "exact": 0.0, "high": 0.04}
ALIASES = {
    "num_inference_steps": "steps",
    "audio_flow_shift": "audio_shift",
    "num_outputs_per_prompt": "n",
    "lora": "loras",
}
# What the protocols let a client choose, but has only one value in h3q.
FIXED: dict[str, Any] = {
    "fps": FPS,
    "negative_prompt": "",
    "guidance_scale": 1,
    "guidance_scale_2": 1,
    "true_cfg_scale": 1,
    "imgvid_cond_noise_aug_for_inference": CONDITION_TIMESTEP,
    "audio_cond_noise_aug_for_inference": 1,
    "enable_upscaling": False,
    "enable_frame_interpolation": False,
    "generate_sound": True,
}
IGNORED = ("user", "vae_use_slicing", "vae_use_tiling")  # they don't describe the clip

_ENVELOPES = ("extra_body", "extra_params")
_OWN_FIELDS = ("prompt", "model", "n", "quality", "loras", "output_format")
_KNOWN = (*_OWN_FIELDS, *ALIASES, *FIXED, *IGNORED, *conditions.FIELDS, *target.FIELDS, *PLAIN, *MEDIA)
_LONGEST_NAME = 200


@dataclass(frozen=True)
class VideoRequest:
    """What a client asks for, before the pipeline has checked it."""

    prompt: Any  # None if it is to come from a clip
    options: dict[str, Any]  # as JSON: media by the names of its copies, and LoRAs by theirs
    count: int
    output_format: str
    model: str
    quality: str
    steps_may_count_sigmas: bool  # SGLang's num_inference_steps is one more than the forwards


def read_request(
    body: dict[str, Any], intake: MediaIntake, lora_folder: LoraFolder, defaults: Mapping[str, Any], *, is_form: bool
) -> VideoRequest:
    """Check a request's fields, and take in its media. ``defaults`` are the server's own options."""
    given = _unwrapped(body)
    _check_names(given)
    fields: dict[str, Any] = {}
    for name, value in given.items():
        _put(fields, ALIASES.get(name, name), value)

    prompt = fields.get("prompt")
    if not isinstance(prompt, str) and not (prompt is None and "from_clip" in fields):
        raise H3QError("the prompt is missing, or is not text. With curl, a file's text is -F 'prompt=<FILE'.")
    count = whole_number(1, MAX_CLIPS).check("n", as_number(fields.get("n", 1)))
    output_format = choice(*OUTPUT_FORMATS).check("output format", fields.get("output_format", "mp4"))
    model = _model(fields.get("model", MODEL_NAME))

    options = {name: plain_value(name, fields[name]) for name in PLAIN if name in fields and name not in target.FIELDS}
    if "preset" in defaults and "from_clip" not in fields:
        options.setdefault("preset", defaults["preset"])
    if "quality" in fields:
        options.setdefault("cache", QUALITY_CACHES[choice(*QUALITY_CACHES).check("quality", fields["quality"])])
    if "loras" in fields:
        options["loras"] = lora_folder.read_field(fields["loras"])

    sources = {name: media_value(name, fields[name]) for name in MEDIA if name in fields}
    options |= map_media(sources, intake.take)
    conditions.add_conditions_(options, fields, intake)
    target.add_target_(options, fields, intake.folder, updated(config.ClipConfig(), defaults), is_form=is_form)
    quality = "high" if options.get("cache", defaults.get("cache")) else "lossless"
    return VideoRequest(prompt, options, count, output_format, model, quality, "num_inference_steps" in given)


def _unwrapped(body: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that have a value, with those of ``extra_body`` and ``extra_params`` among them."""
    fields: dict[str, Any] = {}
    for name, value in body.items():
        if name not in _ENVELOPES:
            _put(fields, name, value)
    for envelope in _ENVELOPES:
        inner = structured(envelope, body.get(envelope) or fields.pop(envelope, {}))
        if not isinstance(inner, dict):
            raise H3QError(f"{envelope} is not an object. Give a JSON object, as text in a form.")
        for name, value in inner.items():
            _put(fields, name, value)
    return fields


def _put(fields: dict[str, Any], name: str, value: Any) -> None:
    if value in (None, "", [], "[]"):
        return
    if name in fields and as_number(fields[name]) != as_number(value):
        raise H3QError(f"{name[:80]} is given twice, with different values. Give it once.")
    fields[name] = value


def _check_names(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name in FIXED and not _equals(value, FIXED[name]):
            raise H3QError(f"{name} is {repr(value)[:80]}, but h3q runs H3 only with {FIXED[name]!r}. Leave it out.")
        if name not in _KNOWN and name in option_names(*config.GENERATE_CONFIGS):
            raise H3QError(f"{name} is not for a request to choose. Leave it out.")
    reject_unknown("the request", (name[:_LONGEST_NAME] for name in fields), _KNOWN)


def _equals(given: Any, wanted: Any) -> bool:
    """Compare a value that may be a form's text with a number, a flag or text."""
    return bool(as_number(given) == wanted or str(given).lower() == str(wanted).lower())


def _model(name: Any) -> str:
    """Return the name to echo. Scripts call H3 by many names, so none is refused."""
    if not isinstance(name, str) or len(name) > _LONGEST_NAME or not name.isprintable():
        raise H3QError(f"model is not a name. Give {MODEL_NAME}, or leave it out.")
    if "h3" not in name.lower():
        log.warning("the request names the model %s, but this server has only %s", name, MODEL_NAME)
    return name
