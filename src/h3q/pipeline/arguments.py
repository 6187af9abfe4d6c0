"""From the API's arguments to checked calls: one, or one for each shot of a list."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from h3q import config
from h3q.config import AdapterConfig, EditConfig, ShortcutConfig
from h3q.errors import H3QError, naming_errors, printable
from h3q.media.clip_formats import FORMATS, format_of
from h3q.media.image_files import IMAGE_FORMATS, check_image_name
from h3q.options import flag_of, options_of, updated
from h3q.pipeline.call import Call, Shot
from h3q.pipeline.latents import is_latents_file, load_latents
from h3q.pipeline.passes import without_regenerate
from h3q.pipeline.record import ClipRecord, read_clip_settings, read_record
from h3q.pipeline.reuse import check_names_no_file, check_same_files
from h3q.pipeline.shot_list import CONTINUES, read_shot_list

log = logging.getLogger(__name__)

Options = Mapping[str, Any]

# An option that is given takes the place of these, if they come from a clip's record or from a list's defaults.
_DISPLACES = {
    "seconds": ("video_frames",),
    "video_frames": ("seconds",),
    "steps": ("sigmas",),
    "sigmas": ("steps", "strength"),
    "strength": ("sigmas",),
    "preset": ("sampler", "steps", "sigmas", "ref_size"),
    "continue_from": (CONTINUES,),
    "init_video": (CONTINUES,),
    "init_img": (CONTINUES,),
}
_ATTENTION_DETAILS = ("sparsity", "vsa_tile", "sol_tau")
_FOR_ONE_SHOT = ("continue_from", "init_video", "control_video", "mask", "audio_mask", "guides", "init_img", "end_img")
_UPSCALES_OWN = ("width", "height", "strength")  # generate has these too, with other meanings
_FLAGS = {name: flag_of(name, option) for each in config.CALL_CONFIGS for name, option in options_of(each).items()}


@dataclass(frozen=True)
class Piece:
    """A shot list's calls, and what they are joined into."""

    list_file: Path
    path: Path
    shots: Sequence[Call]
    soundtrack: Path | None  # of the whole piece


@dataclass(frozen=True)
class CallParser:
    """Makes calls, for a pipeline whose constructor was given these LoRAs and shortcuts."""

    adapters: AdapterConfig
    shortcuts: ShortcutConfig

    def parse(self, prompts: Sequence[str], path: Path, options: Options) -> Call | Piece:
        """Check a call's arguments, after reading any file that supplies more of them."""
        options = _given(options)
        record = updated(config.RecordConfig(), options)
        if record.shots and (record.from_clip or prompts):
            other = "--from" if record.from_clip else "--prompt"
            raise H3QError(f"--shots gives each shot its prompt, so {other} can't be used. Leave one out.")
        if record.shots:
            return self._piece(record.shots, path, options)
        if record.from_clip:
            return self._repeat(record.from_clip, prompts, path, options)
        return self._call(prompts, path, options)

    def parse_image(self, prompts: Sequence[str], path: Path, options: Options) -> Call:
        """Check the arguments of ``image``."""
        options = _given(options)
        origin = updated(config.RecordConfig(), options).from_clip
        details: dict[str, Any] = {}
        if origin:
            record = read_record(origin, "image")
            own = {name: value for name, value in record.options.items() if name in config.IMAGE_OPTIONS}
            record = record._replace(options=own)
            is_same_format = IMAGE_FORMATS.get(origin.suffix.lower()) == IMAGE_FORMATS.get(path.suffix.lower())
            prompts, options = self._as_recorded(record, prompts, options, keeps_quality=is_same_format)
            details = {"origin": record, "other_files": (origin,)}
        image = updated(config.ImageConfig(), options)
        check_image_name(path, image.quality)
        return self._call(prompts, path, options, image=image, **details)

    def parse_upscale(self, clip: Path, prompts: Sequence[str], path: Path, options: Options) -> Call:
        """Check the arguments of ``upscale``. Without a prompt, the clip's own is used."""
        upscaling = updated(config.UpscaleConfig(), options)
        options = {name: value for name, value in _given(options).items() if name not in _UPSCALES_OWN}
        if format_of(path).video is None:
            raise H3QError(f"upscale makes video, but -o is {path}. Give it a name such as large.mp4.")
        options |= {"init_video": clip}
        return self._call(prompts or [_prompt_of(clip)], path, options, upscaling=upscaling)

    def _call(self, prompts: Sequence[str], path: Path, options: Options, **details: Any) -> Call:
        """Return a call with the pipeline's options and its own. ``details`` are the call's other fields."""
        is_shot = "shot" in details
        shortcuts = self.shortcuts
        if _family(options.get("attention") or shortcuts.attention) != _family(shortcuts.attention):
            shortcuts = ShortcutConfig(cache=shortcuts.cache)  # the constructor's tiles or tau were for another kind
        if details.keys() & {"image", "upscaling"}:  # which have too few steps to skip any
            shortcuts = replace(shortcuts, cache=None)
        adapters = updated(self.adapters, options)
        edit = updated(config.EditConfig(), options)
        if edit.upscale == 0:
            edit = replace(edit, upscale=None)
        if adapters.control_net:
            edit = _with_control_net(edit, is_shot=is_shot)
            is_shared = "control_net" not in options or is_shot  # it is a pipeline's, or a whole list's
            if is_shared and not _asks_for_control(edit):
                adapters = replace(adapters, control_net=None)
        return Call(
            prompts=tuple(prompts),
            path=path,
            clip=updated(config.ClipConfig(), options),
            sampling=updated(config.SamplingConfig(), options),
            media=updated(config.MediaConfig(), options),
            output=updated(config.OutputConfig(), options),
            adapters=adapters,
            shortcuts=updated(shortcuts, options),
            edit=edit,
            **details,
        )

    def _repeat(self, clip: Path, prompts: Sequence[str], path: Path, options: Options) -> Call:
        """Return a call with a clip's prompt and options, except for those that are given."""
        record = read_record(clip)
        is_turned_off = updated(config.EditConfig(), options).upscale == 0
        is_audio_alone = format_of(path).video is None  # the sound is that of the first pass
        stops_after_first_pass = "upscale" in record.options and (is_turned_off or is_audio_alone)
        if stops_after_first_pass:
            unscaled = {name: value for name, value in record.options.items() if not name.startswith("upscale")}
            record = record._replace(options=unscaled)
        prompts, options = self._as_recorded(record, prompts, options, keeps_quality=_same_codec(clip, path))
        call = self._call(prompts, path, options, origin=record, other_files=(clip,))
        return without_regenerate(call) if stops_after_first_pass else call

    def _as_recorded(
        self, record: ClipRecord, prompts: Sequence[str], options: Options, *, keeps_quality: bool
    ) -> tuple[Sequence[str], dict[str, Any]]:
        """Return a record's prompt and options, except for those that are given."""
        edit = updated(config.EditConfig(), options)
        if edit.mask and not edit.init_video:  # then the control video is the clip that is inpainted
            edit = replace(edit, init_video=edit.control_video)
        if not prompts:
            check_names_no_file(record.path, record.prompt)
        check_same_files(record, updated(self.adapters, options), updated(config.MediaConfig(), options), edit)
        recorded = dict(record.options)
        if not keeps_quality:
            recorded.pop("crf", None)
            recorded.pop("quality", None)
        constructor = {name: value for name, value in vars(self.shortcuts).items() if value is not None}
        return prompts or [record.prompt], _overriding(_overriding(recorded, constructor), options)

    def _piece(self, list_file: Path, path: Path, options: Options) -> Piece:
        shot_list = read_shot_list(list_file)
        defaults = _overriding(shot_list.defaults, options)
        for name in _FOR_ONE_SHOT:
            if defaults.get(name):
                raise H3QError(f"{_FLAGS[name]} is for one shot, not for all of --shots. Put it under its [[shot]].")
        format_of(path, updated(config.OutputConfig(), defaults).crf)
        soundtrack = updated(config.EditConfig(), defaults).soundtrack
        defaults.pop("soundtrack", None)

        calls = []
        for number, own in enumerate(shot_list.shots, 1):
            shot = Shot(list_file, number, continues=False)
            with naming_errors(str(shot)):
                merged = _overriding(defaults, own)
                if number == 1 and own.get(CONTINUES):
                    raise H3QError("there is no shot before it to continue. Give continue a clip's name, or nothing.")
                if soundtrack and (own.get("soundtrack") or own.get("audio_mask")):
                    name = "soundtrack" if own.get("soundtrack") else "audio-mask"
                    raise H3QError(f"it has its own {name}, but the whole piece has a soundtrack. Leave one out.")
                if "prompt" not in merged:
                    raise H3QError('it has no prompt. Give it one, as prompt = "...".')
                shot = shot._replace(continues=number > 1 and merged.get(CONTINUES, False))
                shot_path = path.with_stem(f"{path.stem}-shot{number}")
                call = self._call([merged["prompt"]], shot_path, merged, shot=shot, other_files=tuple(shot_list.files))
                if len(call.clip.seed) > 1:
                    raise H3QError("--shots takes one --seed for each shot. Give only one.")
            calls.append(replace(call, output=replace(call.output, keep_latents=True, resume=True)))
        return Piece(list_file, path, calls, soundtrack)


def _given(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _with_control_net(edit: EditConfig, *, is_shot: bool) -> EditConfig:
    """Return what the edit options mean when there is a ControlNet."""
    if is_shot and not (edit.control_video or edit.mask):  # a list's strength is for its other shots
        return replace(edit, control_strength=None)
    if edit.control_video and edit.mask and not (edit.init_video or edit.continue_from):
        log.warning("with no --init-video, --mask inpaints %s itself", printable(edit.control_video))
        return replace(edit, init_video=edit.control_video, control_video=None)
    return edit


def _asks_for_control(edit: EditConfig) -> bool:
    """Return whether a call uses a ControlNet that is there for other calls too."""
    if edit.control_strength == 0:
        return bool(edit.control_video)  # which still gives the size and length
    return bool(edit.control_video or edit.mask or edit.control_strength)


def _prompt_of(clip: Path) -> str:
    """Return the prompt in a clip or latents that h3q wrote."""
    is_latents = clip.is_file() and is_latents_file(clip)
    prompt = (load_latents(clip).settings if is_latents else read_clip_settings(clip)).get("prompt")
    if not isinstance(prompt, str):
        clip.stat()
        raise H3QError(f"{clip} holds no prompt from h3q. Describe what it shows, with -p or --prompt-file.")
    check_names_no_file(clip, prompt)
    return prompt


def _same_codec(clip: Path, output: Path) -> bool:
    """Return whether a clip's ``crf`` would mean the same for an output. A clip of no known suffix is taken to."""
    new = format_of(output)
    old = FORMATS.get(clip.suffix.lower(), new)
    return new.video is not None and new.video.crf is not None and new.video == old.video


def _overriding(earlier: Options, later: Options) -> dict[str, Any]:
    """Return two sets of options as one, leaving out the earlier ones that a later one takes the place of."""
    displaced = {other for name in later for other in _DISPLACES.get(name, ())}
    if "attention" in later and _family(later["attention"]) != _family(earlier.get("attention", later["attention"])):
        displaced.update(_ATTENTION_DETAILS)
    return {name: value for name, value in earlier.items() if name not in displaced} | dict(later)


def _family(attention: object) -> object:
    """Return a kind of attention without its precision."""
    return attention.removesuffix("-int8") if isinstance(attention, str) else attention
