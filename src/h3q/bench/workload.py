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

_TEXT_SHARE = 128  # one token in this many is text, and as many again are audio
_TEXT_TAG, _AUDIO_TAG, _VIDEO_TAG = 1, 2, 0
_KITCHEN_TILE = 64
_FRAME = (24, 42)  # tokens in a 1344x768 frame


@dataclass(frozen=True)
class Workload:
    """The size of a benchmark, and the inputs that follow from it."""

    architecture: Architecture
    tokens: int
    device: torch.device
    rounds: int

    def normal(self, *shape: int, seed: int = 0) -> Tensor:
        """Return seeded BF16 noise."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.randn(shape, generator=generator, device=self.device, dtype=torch.bfloat16)

    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return Q, K and V as ``[1, heads, tokens, head_dim]``, stored token by token."""
        arch = self.architecture
        q, k, v = self.normal(3, 1, self.tokens, arch.num_attention_heads, arch.attention_head_dim).transpose(2, 3)
        return q, k, v

    def block_weights(self, quantize: str | None) -> BlockWeights:
        """Return one block of random weights, in a format or in BF16."""
        checkpoint = random_checkpoint(replace(self.architecture, num_layers=1))
        return DitLoader.plan(checkpoint, quantize=quantize).block("blocks.0", self.device).load(self.device)

    @property
    def segments(self) -> list[tuple[slice, int]]:
        """Each modality's rows and its tag."""
        text_end = self.tokens // _TEXT_SHARE
        audio_end = 2 * self.tokens // _TEXT_SHARE
        return [
            (slice(0, text_end), _TEXT_TAG),
            (slice(text_end, audio_end), _AUDIO_TAG),
            (slice(audio_end, self.tokens), _VIDEO_TAG),
        ]

    def tags(self) -> Tensor:
        """Return each row's modality."""
        return torch.cat([torch.full((rows.stop - rows.start,), tag) for rows, tag in self.segments]).to(self.device)

    def positions(self) -> Tensor:
        """Return each row's frame, row and column."""
        row = torch.arange(self.tokens, device=self.device)
        height, width = _FRAME
        return torch.stack((row // (height * width), row // width % height, row % width), dim=1).float()

    def layout(self) -> AttentionMetadata:
        """Return the rotary angles of one dense sequence."""
        count = self.architecture.rope_inv_freq_len
        frequencies = 1e4 ** -(torch.arange(count, device=self.device) / count)
        angles = (self.positions()[:, :, None] * frequencies).flatten(1)
        return AttentionMetadata(Rotary(angles.cos(), angles.sin()))

    def tenth(self) -> Pattern:
        """Return the pattern of comfy-kitchen's top-k: tiles of 64 tokens, each of which sees its best tenth."""
        tiles = consecutive_tiles(range(self.tokens), _KITCHEN_TILE, self.device)
        region = 0, len(tiles.sizes), kept_tiles(len(tiles.sizes), 0.9)
        return Pattern(tiles, 0, torch.tensor([region], dtype=torch.int32, device=self.device))

    def modulation(self) -> Tensor:
        """Return a block's AdaLN shifts, scales and gates for each modality."""
        return 0.5 * self.normal(3, 6, self.architecture.hidden_size, seed=1)

    def step_inputs(self) -> dict[str, Any]:
        """Return the arguments of the transformer's ``forward``."""
        arch = self.architecture
        tags = self.tags()
        text, audio, video = (torch.arange(rows.start, rows.stop, device=self.device) for rows, _ in self.segments)
        return {
            "hidden_states": self.normal(1, len(video), arch.latents_dim * PATCH_AREA).float(),
            "audio_hidden_states": self.normal(1, len(audio), arch.audio_latents_dim).float(),
            "encoder_hidden_states": self.normal(1, len(text), arch.text_dim),
            "timestep": torch.tensor([0.1, 0.3], device=self.device),
            "timestep_indices": (tags == _AUDIO_TAG).long(),
            "token_tags": tags,
            "position_ids": self.positions(),
            "video_indices": video,
            "audio_indices": audio,
            "text_indices": text,
            "return_dict": False,
        }
