"""What to generate: a call's options, checked, and resolved against the checkpoint and H3's grids."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from h3q import spec
from h3q.checkpoint.recipe import Recipe
from h3q.checkpoint.source import Checkpoint
from h3q.config import (
    COMFYUI_DEFAULTS,
    PRESETS,
    AdapterConfig,
    ClipConfig,
    MediaConfig,
    OutputConfig,
    Preset,
    SamplingConfig,
    ShortcutConfig,
)
from h3q.errors import H3QError
from h3q.media.clip_formats import ClipFormat, format_of
from h3q.media.resize import RefSize, nearest_on_grid
from h3q.sampling.schedules import Step, StreamPair, make_steps

log = logging.getLogger(__name__)

_SHORTEST_TRAINED = spec.round_frames_up(spec.TRAINED_FRAMES.start)


@dataclass(frozen=True)
class Call:
    """The arguments of one ``generate`` or ``stream``."""

    prompts: tuple[str, ...]
    path: Path
    clip: ClipConfig
    sampling: SamplingConfig
    media: MediaConfig
    output: OutputConfig
    adapters: AdapterConfig
    shortcuts: ShortcutConfig

    def __post_init__(self) -> None:
        for prompt in self.prompts or ("",):
            check_prompt(prompt)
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

    @property
    def clip_format(self) -> ClipFormat:
        return format_of(self.path, self.output.crf)

    @property
    def preset(self) -> Preset:
        return PRESETS[self.sampling.preset] if self.sampling.preset else COMFYUI_DEFAULTS

    @property
    def ref_size(self) -> RefSize:
        return self.media.ref_size or self.preset.ref_size


@dataclass(frozen=True)
class Request:
    """One clip, with every choice made."""

    width: int
    height: int
    frames: int
    ref_size: RefSize
    sampler: str
    steps: int
    sigmas: tuple[float, ...] | None  # the video's, ending in 0; None for evenly timed steps
    flow_shift: float
    audio_shift: float
    noise_scale: float = 1.0  # of the starting noise and of the sigmas
    prompt: str = ""
    seed: int = 0

    @property
    def seconds(self) -> float:
        return self.frames / spec.FPS

    @property
    def tokens(self) -> int:
        """The number of video and audio tokens to generate."""
        return count_tokens(self.width, self.height, self.frames)

    def schedule(self) -> list[Step]:
        """Return every step."""
        return make_steps(self.steps, StreamPair(self.flow_shift, self.audio_shift), self.sigmas, self.noise_scale)


def check_prompt(prompt: object) -> None:
    """Refuse a prompt that is empty or isn't text."""
    if not isinstance(prompt, str) or not prompt.strip():
        raise H3QError("the prompt is empty. Describe the clip and its sound, with -p or --prompt-file.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise H3QError("the prompt holds bytes that are not text. Give it in UTF-8.") from None


def count_tokens(width: int, height: int, frames: int) -> int:
    """Return the number of video and audio tokens in a clip."""
    latent_frames, audio_length = spec.latent_lengths(frames)
    return latent_frames * (width // spec.GRID) * (height // spec.GRID) + 2 * audio_length


def check_tokens(width: int, height: int, frames: int) -> None:
    """Refuse a clip that is past the limit on tokens."""
    tokens = count_tokens(width, height, frames)
    if tokens > spec.MAX_TOKENS:
        raise H3QError(f"this clip is {tokens:,} tokens; the limit is {spec.MAX_TOKENS:,}. Make it smaller or shorter.")


def choose_frames(clip: ClipConfig) -> int:
    """Return the clip's length on H3's grid, with a notice if that changes it or H3 wasn't trained for it."""
    if clip.seconds is not None:
        asked = max(1, math.ceil(round(clip.seconds * spec.FPS, 6)))
    else:
        asked = clip.video_frames or spec.DEFAULT_FRAMES
    frames = spec.round_frames_up(asked)
    if frames != asked:
        log.warning("%d frames round up to %d (%.2f s), the next 17k+5", asked, frames, frames / spec.FPS)
    if frames not in spec.TRAINED_FRAMES:
        log.warning("%.2f s is outside the 4-15 s that H3 was trained on, so quality may suffer", frames / spec.FPS)
    return frames


def make_request(call: Call, size: Sequence[int], checkpoint: Checkpoint, recipe: Recipe | None) -> Request:
    """Return what all of a call's clips share. ``size`` is their width, height and frames."""
    width, height, frames = size
    sampling = call.sampling
    if recipe:
        _check_as_trained(sampling, checkpoint.path, recipe)
        trained = recipe.steps, recipe.sigmas, recipe.flow_shift, recipe.audio_shift, recipe.noise_scale
        return Request(width, height, frames, call.ref_size, "euler", *trained)

    if sampling.sampler:
        sampler = sampling.sampler
    elif sampling.sigmas or call.shortcuts.cache:  # published sigmas and cache thresholds are for Euler
        sampler = "euler"
    else:
        sampler = call.preset.sampler
    steps = len(sampling.sigmas) - 1 if sampling.sigmas else sampling.steps or call.preset.steps
    flow_shift = sampling.flow_shift or checkpoint.architecture.sigma_shift_video
    audio_shift = sampling.audio_shift or checkpoint.architecture.sigma_shift_audio
    return Request(width, height, frames, call.ref_size, sampler, steps, sampling.sigmas, flow_shift, audio_shift)


def _check_as_trained(sampling: SamplingConfig, path: Path, recipe: Recipe) -> None:
    """Refuse the options that ``pick_recipe`` doesn't see, if they go against a few-step model's training."""
    if sampling.sampler not in (None, "euler"):
        raise H3QError(f"{path} ({recipe.name}) was trained for euler, not {sampling.sampler}. Leave out --sampler.")
    if sampling.audio_shift not in (None, recipe.audio_shift):
        raise H3QError(f"{path} ({recipe.name}) was trained for {recipe}. Leave out --audio-shift.")


def smaller_requests(request: Request) -> Iterator[Request]:
    """Yield ever smaller clips to suggest: shorter down to the trained length, then of lower resolution."""
    while request.frames > _SHORTEST_TRAINED:
        frames = max(_SHORTEST_TRAINED, spec.encoded_frames(request.frames * 3 // 4 + spec.LEAD_FRAMES))
        request = replace(request, frames=frames)
        yield request
    for scale in (0.85, 0.7, 0.6, 0.5, 0.4, 0.3):
        width = nearest_on_grid(request.width * scale)
        height = nearest_on_grid(request.height * scale)
        yield replace(request, width=width, height=height)
