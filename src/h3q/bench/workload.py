"""Seeded inputs for one block or one step, packed as H3 packs them: text, audio, then video."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from h3q.checkpoint.architecture import PATCH_AREA, Architecture
from h3q.checkpoint.synthetic import random_checkpoint
from h3q.kernels.rope import Rotary
from h3q.kernels.routing import Pattern, kept_tiles
from h3q.kernels.tiles import consecutive_tiles
from h3q.loading.dit_loader import DitLoader
from h3q.models.dit.block import AttentionMetadata, BlockWeights

_FRAME = (24, 42)  # tokens in a 1344x768 frame


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    tokens: int
    device: torch.device
    rounds: int

    def normal(self, *shape: int, seed: int = 0) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)

    def block_weights(self, quantize: str | None) -> BlockWeights:
        checkpoint = random_checkpoint(replace(self.architecture, num_layers=1))
        return DitLoader.plan(checkpoint, quantize=quantize).block("blocks.0", self.device).load(self.device)

    @property
    def segments(self) -> list[tuple[slice, int]]:
        """Each modality's rows and its tag."""
        text = self.tokens // 128
        audio = self.tokens // 64
        return [(slice(0, text), 1), (slice(text, audio), 2), (slice(audio, self.tokens), 0)]

    def tags(self) -> Tensor:
        return torch.cat([torch.full((rows.stop - rows.start,), tag) for rows, tag in self.segments]).to(self.device)

    def positions(self) -> Tensor:
        row = torch.arange(self.tokens, device=self.device)
        height, width = _FRAME
        return torch.stack((row // (height * width), row // width % height, row % width), dim=1).float()

    def layout(self) -> AttentionMetadata:
        count = self.architecture.rope_inv_freq_len
        angles = (self.positions()[:, :, None] * 1e4 ** -(torch.arange(count, device=self.device) / count)).flatten(1)
        return AttentionMetadata(Rotary(angles.cos(), angles.sin()))

    def tenth(self) -> Pattern:
        """What comfy-kitchen's top-k does: runs of 64 tokens, each of which sees its best tenth."""
        tiles = consecutive_tiles(range(self.tokens), 64, self.device)
        region = 0, len(tiles.sizes), kept_tiles(len(tiles.sizes), 0.9)
        return Pattern(tiles, 0, torch.tensor([region], dtype=torch.int32, device=self.device))

    def modulation(self) -> Tensor:
        return 0.5 * self.normal(3, 6, self.architecture.hidden_size, seed=1)

    def step_inputs(self) -> dict[str, Any]:
        arch = self.architecture
        tags = self.tags()
        text, audio, video = (torch.arange(rows.start, rows.stop, device=self.device) for rows, _ in self.segments)
        return {
            "hidden_states": self.normal(1, len(video), arch.latents_dim * PATCH_AREA).float(),
            "audio_hidden_states": self.normal(1, len(audio), arch.audio_latents_dim).float(),
            "encoder_hidden_states": self.normal(1, len(text), arch.text_dim),
            "timestep": torch.tensor([0.1, 0.3], device=self.device),
            "timestep_indices": (tags == 2).long(),
            "token_tags": tags,
            "position_ids": self.positions(),
            "video_indices": video,
            "audio_indices": audio,
            "text_indices": text,
            "return_dict": False,
        }
