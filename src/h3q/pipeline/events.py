"""What ``Pipeline.stream`` yields."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from h3q.pipeline.plan import Plan
    from h3q.pipeline.request import Request
    from h3q.sampling.latents import Latents


JOINING = "joining"  # the last stage of a shot list; ``plan`` names those that take memory


@dataclass(frozen=True)
class Checked:
    """What ``Pipeline.check`` has found that a call would make."""

    plan: Plan
    request: Request  # of the first clip
    frames: int  # of each output
    steps: int  # for each clip, in all its windows and passes
    first_pass: Request | None = None  # the smaller clip that ``upscale`` starts from


@dataclass(frozen=True)
class Clip:
    """A clip or image that has been written."""

    path: Path
    request: Request  # as it was generated, after rounding
    latents: Latents
    seconds: dict[str, float]  # each stage's time, over all the clips of the call
    plan: Plan


@dataclass(frozen=True)
class Planned:
    """The request is accepted. It comes again if the plan changes, after a download or when memory runs out."""

    plan: Plan
    notes: tuple[str, ...] = ()  # the files, kernels and settings that were chosen, as lines for the user


@dataclass(frozen=True)
class StageStarted:
    """A stage begins: downloading, text encoder, conditioning, loading, upscaling, denoising, decoding or joining."""

    stage: str


@dataclass(frozen=True)
class Progress:
    """A stage has done ``done`` of its ``total``. In denoising they are steps, and ``done`` moves with each block."""

    stage: str
    done: float
    total: float


@dataclass(frozen=True)
class StepDone:
    """A denoising step has finished."""

    step: int  # from 1, and on through all the windows of a long clip and both passes of --upscale
    steps: int
    output: Path  # the clip that it is for
    cached: bool = False  # whether the step cache skipped most of it
    # The estimate of the clip so far, roughly: [latent frames, height / 16, width / 16, 3] bytes.
    # The tiny VAE gives a frame for each latent frame too, but at full size.
    preview: Tensor | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class StageDone:
    """A stage has ended."""

    stage: str
    seconds: float
    planned_vram: float | None  # bytes, if the plan has a line for the stage
    reserved_vram: int | None  # the bytes that PyTorch had to reserve on a CUDA GPU


@dataclass(frozen=True)
class Finished:
    """A clip is on disk."""

    clip: Clip


@dataclass(frozen=True)
class Joined:
    """The piece of a shot list is on disk."""

    path: Path
    shots: tuple[Path, ...]


@dataclass(frozen=True)
class Cancelled:
    """The ``cancel`` event was set. It is the last event, and ``resume=True`` goes on from the last finished step."""


Event = Planned | StageStarted | Progress | StepDone | StageDone | Finished | Joined | Cancelled
