"""A memory plan: for each stage, where the weights wait and the peak that follows."""

from dataclasses import dataclass
from enum import Enum, auto

from h3q.arithmetic import GIB
from h3q.console import size_text
from h3q.models.dit.execution import ExecutionConfig
from h3q.models.dit.placement import TransformerPlacement
from h3q.runtime.memory import MemorySize
from h3q.runtime.offload import Placement

# The stages of a run, in order.
DOWNLOADING = "downloading"
TEXT_ENCODER = "text encoder"
CONDITIONING = "conditioning"
LOADING = "loading"
UPSCALING = "upscaling"
DENOISING = "denoising"
DECODING = "decoding"


class Keep(Enum):
    """Which models stay loaded through the others' stages."""

    NOTHING = auto()
    BETWEEN_CLIPS = auto()  # the transformer and the video decoder, so that a batch's clips are written one by one
    EVERYTHING = auto()  # for the next call too


@dataclass(frozen=True)
class StagePlan:
    """One line of a plan."""

    name: str
    peak: MemorySize
    details: str
    download: int = 0  # bytes that must be fetched first

    def __str__(self) -> str:
        memory = f"VRAM {self.peak.vram / GIB:5.2f} GiB   RAM {self.peak.ram / GIB:5.2f} GiB"
        return f"{self.name:<13} {memory}   download {size_text(self.download):>8}   {self.details}"


@dataclass(frozen=True)
class DecodingPlan:
    """Where the video decoder's blocks wait, and how many tiles share each block's arrival."""

    blocks: Placement
    tiles_at_once: int
    is_draft: bool = False  # the tiny VAE decodes instead, and it has neither


@dataclass(frozen=True)
class Plan:
    """Every choice about memory for one call. None of them changes a bit."""

    stages: list[StagePlan]
    text_layers: Placement
    transformer: TransformerPlacement
    execution: ExecutionConfig
    decoding: DecodingPlan
    keep: Keep
    reads_blocks_ahead: bool = False  # the transformer's blocks arrive while the encoders run
    reads_decoder_ahead: bool = False  # the video decoder's arrive while the transformer runs
    prepares_vaes: bool = False  # diffusers is imported meanwhile too, and the audio decoder is read into RAM
    keeps_parts: bool = False  # the vision tower and the VAEs' smaller parts stay on the device once they are read
    offloads_upscaler: bool = False  # its two activations of the whole clip wait in RAM

    @property
    def largest_stage(self) -> StagePlan:
        """The stage that takes the most VRAM."""
        return max(self.stages, key=lambda stage: stage.peak.vram)

    def lines(self) -> list[str]:
        """Return a line of text for each stage."""
        return [str(stage) for stage in self.stages]
