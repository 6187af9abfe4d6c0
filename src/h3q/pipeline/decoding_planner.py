"""Planning the decoding stage's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from h3q import spec
from h3q.arithmetic import FP32_BYTES
from h3q.media.write import QUEUED_CHUNKS
from h3q.models import audio_vae, image_vae, tiny_vae, video_decoder
from h3q.models.component import Component
from h3q.pipeline.machine import Machine
from h3q.pipeline.plan import DecodingPlan
from h3q.runtime.memory import NO_MEMORY, MemorySize, StackFootprint
from h3q.runtime.offload import Placement

_AUDIO_COPIES = 3  # of its samples: in pieces, joined, and fitted to the frames
_IMAGE_COPIES = 5  # of an image's pixels: decoded, as Pillow holds and resizes them, and as the file
_RGB = 3


class Decoding(NamedTuple):
    """The decoding stage's choices and their cost."""

    plan: DecodingPlan
    peak: MemorySize
    held: MemorySize  # between clips
    details: str


@dataclass(frozen=True)
class DecodingPlanner:
    """Plans the decoding of a clip or an image."""

    machine: Machine
    vaes: Sequence[Component]  # the video's and the audio's, or H3-Image's alone
    draft_vae: Component | None = None  # which takes the place of the video's

    @cached_property
    def blocks(self) -> StackFootprint:
        specs = [] if self.draft_vae else video_decoder.block_specs(self.vaes[0])
        return StackFootprint.of(specs, self.machine.device)

    def plan(self, width: int, height: int, frames: int, available: MemorySize, *, offload: bool) -> Decoding:
        """Prefer more tiles at once to more resident blocks, since then the blocks are streamed fewer times."""
        output = _output_memory(width, height, frames)
        audio = sum(audio_vae.decoding_bytes(vae, frames / spec.FPS) for vae in self.vaes[1:])
        if self.draft_vae:
            peak = MemorySize(max(tiny_vae.work_bytes(self.draft_vae, height, width), audio), 0) + output
            return Decoding(DecodingPlan(Placement(), 0, is_draft=True), peak, NO_MEMORY, "a draft, by the tiny VAE")

        room = available - output
        work_bytes = image_vae.decoding_bytes if frames == 1 else video_decoder.work_bytes
        for tiles in range(video_decoder.tile_count(self.vaes[0], height, width), 0, -1):
            work = work_bytes(self.vaes[0], height, width, tiles, self.machine.device)
            placement = self.blocks.place(room, work, offload=offload)
            if self.blocks.peak(placement, work) <= room.vram:
                break
        held = self.blocks.held(placement)
        vram = max(self.blocks.peak(placement, work), held.vram + audio)
        if vram > room.vram and not offload:
            return self.plan(width, height, frames, available, offload=True)
        peak = MemorySize(vram, self.blocks.loading(placement).ram) + output
        details = f"layers: {self.blocks.describe(placement)}; tiles at once: {tiles}"
        return Decoding(DecodingPlan(placement, tiles), peak, held, details)


def _output_memory(width: int, height: int, frames: int) -> MemorySize:
    """Return the RAM of the pixels and samples that are on their way to the file."""
    frame = _RGB * width * height
    if frames == 1:
        return MemorySize(0, _IMAGE_COPIES * frame)
    chunks = QUEUED_CHUNKS + 2  # with the one that is being written, and the one that is arriving
    samples = 2 * frames * spec.SAMPLE_RATE / spec.FPS
    return MemorySize(0, chunks * spec.CHUNK_FRAMES * frame + _AUDIO_COPIES * samples * FP32_BYTES)
