"""A call: its options, each checked already, and the rules for which of them go together."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from h3q import spec
from h3q.config import (
    COMFYUI_DEFAULTS,
    DEFAULT_STRENGTH,
    PRESETS,
    AdapterConfig,
    ClipConfig,
    EditConfig,
    ImageConfig,
    MediaConfig,
    OutputConfig,
    Preset,
    SamplingConfig,
    ShortcutConfig,
    UpscaleConfig,
)
from h3q.errors import H3QError, naming_errors
from h3q.media.clip_formats import ClipFormat, format_of
from h3q.media.resize import RefSize
from h3q.options import named_files
from h3q.pipeline.record import ClipRecord


class Shot(NamedTuple):
    """A call's place in a shot list."""

    list_file: Path
    number: int  # from 1
    continues: bool  # the shot before it

    def __str__(self) -> str:
        return f"{self.list_file}, shot {self.number}"


@dataclass(frozen=True)
class Call:
    """The arguments of one ``generate``, ``upscale`` or ``image``, of one shot, or of one pass of ``--upscale``."""

    prompts: tuple[str, ...]
    path: Path
    clip: ClipConfig
    sampling: SamplingConfig
    media: MediaConfig
    output: OutputConfig
    adapters: AdapterConfig
    shortcuts: ShortcutConfig
    edit: EditConfig = field(default_factory=EditConfig)
    shot: Shot | None = None
    origin: ClipRecord | None = None  # of the clip that --from names
    other_files: tuple[Path, ...] = ()  # that options were read from
    upscaling: UpscaleConfig | None = None  # if it refines a smaller clip: ``edit.init_video``, or a first pass
    image: ImageConfig | None = None  # if it makes an image

    def __post_init__(self) -> None:
        for prompt in self.prompts or ("",):
            check_prompt(prompt, "the image" if self.image else "the clip and its sound")
        if not self.clip.seed:
            raise H3QError("the list of seeds is empty. Give at least one.")
        if self.clip.seconds is not None and self.clip.video_frames is not None:
            raise H3QError("the length is given both in frames and in seconds. Give only one.")
        if self.sampling.sigmas:
            steps = len(self.sampling.sigmas) - 1
            if steps > spec.MAX_STEPS:
                raise H3QError(f"the sigmas make {steps} steps; the limit is {spec.MAX_STEPS}. Give fewer.")
            if self.sampling.steps not in (None, steps):
                raise H3QError(f"the sigmas make {steps} steps, not {self.sampling.steps}. Leave --steps out.")
        self._check_combinations()
        self._check_control()
        self._check_upscaling()
        if self.output.taesd_preview_only and not self.output.taesd:
            raise H3QError("--taesd-preview-only needs the tiny VAE. Give its file with --taesd.")

    def _check_combinations(self) -> None:
        edit = self.edit
        continues = bool(edit.continue_from) or self.continues_shot
        for flag, value in (("--mask", edit.mask), ("--audio-mask", edit.audio_mask), ("--strength", edit.strength)):
            if value and continues:
                raise H3QError(f"{flag} changes a clip, and --continue adds to one. Do one, then the other.")
            if value and not edit.init_video:
                raise H3QError(f"{flag} needs a clip to work on. Give that with --init-video.")
        if continues and edit.init_video:
            raise H3QError("--init-video changes a clip, and --continue adds to one. Do one, then the other.")
        if continues and self.media.init_img:
            raise H3QError("--init-img and --continue both give the start. Leave one out, or pin it with --guide.")
        if edit.soundtrack and edit.audio_mask:
            raise H3QError("--soundtrack locks the sound that --audio-mask would repaint. Leave one out.")
        strength = self.upscaling.strength if self.upscaling else edit.strength
        if strength and self.sampling.sigmas:
            raise H3QError("--strength and --sigmas both say where the steps start. Leave one out.")

    def _check_control(self) -> None:
        edit = self.edit
        if self.adapters.control_net:
            if not (edit.control_video or edit.mask):
                raise H3QError("--control-net has nothing to follow. Give --control-video, or --mask to inpaint.")
        elif edit.control_video or edit.control_strength:
            flag = "--control-video" if edit.control_video else "--control-strength"
            raise H3QError(f"{flag} needs a ControlNet. Give its file with --control-net.")

    def _check_upscaling(self) -> None:
        edit = self.edit
        if self.upscaling and self.upscaling.scale and (self.upscaling.width or self.upscaling.height):
            raise H3QError("the new size is given both by --scale and by -W or -H. Give only one.")
        if edit.upscale_strength and not edit.upscale:
            raise H3QError("--upscale-strength needs a scale. Give that with --upscale.")
        if not edit.upscale:
            return
        if self.shot:
            raise H3QError("--upscale can't be used with --shots. Give the finished piece to `h3q upscale`, with -p.")
        keeping = ("--continue", edit.continue_from), ("--mask", edit.mask), ("--audio-mask", edit.audio_mask)
        for flag, value in keeping:
            if value:
                raise H3QError(
                    f"{flag} keeps part of a clip as it is, and --upscale changes all of it. "
                    "Give the result to `h3q upscale` instead."
                )
        if self.clip_format.video is None:
            raise H3QError(f"--upscale is for video, but -o is {self.path}. Leave it out.")

    def naming_errors(self) -> AbstractContextManager[None]:
        """Return a context in which a refusal says which shot it is about, if this is one."""
        return naming_errors(str(self.shot)) if self.shot else nullcontext()

    @property
    def continues_shot(self) -> bool:
        return self.shot is not None and self.shot.continues

    @property
    def command(self) -> str:
        """The command that makes such a call."""
        if self.image:
            return "image"
        return "upscale" if self.upscaling else "generate"

    @property
    def files(self) -> list[Path]:
        """Every file that the call names, and so mustn't write."""
        named = [file.path for file in named_files(self.media, self.edit, self.adapters)]
        return [*named, *self.other_files, *filter(None, [self.output.taesd])]

    @property
    def strength(self) -> float:
        """The share of the schedule that is run."""
        starts_from_video = self.edit.init_video and not self.edit.has_mask and not self.sampling.sigmas
        return self.edit.strength or (DEFAULT_STRENGTH if starts_from_video else 1.0)

    @property
    def control_strength(self) -> float:
        return 1.0 if self.edit.control_strength is None else self.edit.control_strength

    @property
    def keeps_latents(self) -> bool:
        return self.output.keep_latents or self.output.is_draft

    @property
    def clip_format(self) -> ClipFormat:
        return format_of(self.path, self.output.crf)

    @property
    def preset(self) -> Preset:
        return PRESETS[self.sampling.preset] if self.sampling.preset else COMFYUI_DEFAULTS

    @property
    def ref_size(self) -> RefSize:
        return self.media.ref_size or self.preset.ref_size


def check_prompt(prompt: object, subject: str = "the clip and its sound") -> None:
    """Refuse a prompt that is empty or isn't text."""
    if not isinstance(prompt, str) or not prompt.strip():
        raise H3QError(f"the prompt is empty. Describe {subject}, with -p or --prompt-file.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise H3QError("the prompt holds bytes that are not text. Give it in UTF-8.") from None
