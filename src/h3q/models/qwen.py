"""Qwen3-VL as H3 uses it: a language model that is cut short and has no final norm, and perhaps a vision tower.

The language layers are h3q's own, with the bits of transformers'. Every new prompt waits for them, and importing
transformers would take longer than all the rest of a run's start-up.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from h3q.checkpoint.layouts.text_encoder import LAYERS
from h3q.models.shapes.settings import Count, Width, read_settings, require
from h3q.models.shapes.vision_tower import VisionConfig


@dataclass(frozen=True)
class TextConfig:
    """The language model's sizes. The keys and defaults are transformers', and not the released model's."""

    vocab_size: Width = 151936
    hidden_size: Width = 4096
    intermediate_size: Width = 22016
    num_attention_heads: Width = 32
    num_key_value_heads: Width = 32
    head_dim: Width = 128
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    rope_type: Literal["default"] = "default"
    rope_theta: float = 5e5
    mrope_section: tuple[Count, ...] = (24, 20, 20)  # how many frequencies follow time, height and width

    def __post_init__(self) -> None:
        require(self.num_attention_heads % self.num_key_value_heads == 0, "its key heads don't divide its heads")
        require(self.head_dim % 2 == 0, "head_dim is odd")
        require(len(self.mrope_section) == 3, "mrope_section is not three numbers")


@dataclass(frozen=True)
class QwenConfig:
    """The sizes of both parts."""

    text_config: TextConfig
    vision_config: VisionConfig

    @staticmethod
    def read(stated: Mapping[str, Any]) -> "QwenConfig":
        """Read transformers' config.json, old or new. Raises ValueError for settings that h3q can't run."""
        text = read_settings(TextConfig, _section(stated, "text_config"))
        return QwenConfig(text, read_settings(VisionConfig, _section(stated, "vision_config")))


def _section(stated: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return one part's settings, with the rotary ones brought up beside the rest."""
    section = stated.get(name) or {}
    require(isinstance(section, dict), f"{name} is not an object")
    rotary = section.get("rope_scaling") or section.get("rope_parameters") or {}
    require(isinstance(rotary, dict), f"the rotary settings of {name} are not an object")
    return {**section, "rope_type": rotary.get("type"), **rotary}


class Qwen(nn.Module):
    """The text encoder's modules. ``text_encoder`` runs them, a layer at a time."""

    def __init__(self, config: QwenConfig, build_tower: Callable[[], nn.Module] | None) -> None:
        super().__init__()
        self.config = config
        self.has_vision = build_tower is not None
        self.language_model = _LanguageModel(config.text_config)
        self._build_tower = build_tower or nn.Identity

    @cached_property
    def visual(self) -> nn.Module:
        """transformers' vision tower, which is built when it is first used."""
        return self._build_tower()


class _LanguageModel(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self._config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(LAYERS))

    def rotary(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the cosines and sines for ``[3, tokens]`` positions. The frequencies take the three axes in turn."""
        config = self._config
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32, device="cpu") / config.head_dim
        frequencies = (1.0 / config.rope_theta**exponents).to(positions.device)
        by_axis = positions[:, :, None].float() * frequencies
        angles = by_axis[0]
        for axis in (1, 2):
            channels = slice(axis, 3 * config.mrope_section[axis], 3)
            angles[:, channels] = by_axis[axis, :, channels]
        return angles.cos().repeat(1, 2).to(dtype), angles.sin().repeat(1, 2).to(dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each channel in the first half of a head together with its partner in the second."""
    first, second = x.chunk(2, dim=-1)
    turned = torch.cat((-second, first), dim=-1).mul_(sin)
    return (x * cos).add_(turned)


class _RmsNorm(nn.Module):
    """An RMS norm that rounds to the input's dtype before its weight is applied, unlike PyTorch's."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self._eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        wide *= torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self._eps)
        return wide.to(x.dtype).mul_(self.weight)


class _Attention(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self._head_dim = config.head_dim
        width = config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(width, queries, config.attention_bias)
        self.k_proj = nn.Linear(width, keys, config.attention_bias)
        self.v_proj = nn.Linear(width, keys, config.attention_bias)
        self.o_proj = nn.Linear(queries, width, config.attention_bias)
        self.q_norm = _RmsNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = _RmsNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        by_head = (*x.shape[:2], -1, self._head_dim)
        q = _rotated(self.q_norm(self.q_proj(x).view(by_head)).transpose(1, 2), cos, sin)
        k = _rotated(self.k_norm(self.k_proj(x).view(by_head)).transpose(1, 2), cos, sin)
        v = self.v_proj(x).view(by_head).transpose(1, 2)
        # Without FlashAttention, as on Windows, shared key heads would make PyTorch hold every score at once.
        k, v = (shared.repeat_interleave(q.shape[1] // shared.shape[1], dim=1) for shared in (k, v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1, scale=self._head_dim**-0.5)
        result: Tensor = self.o_proj(attended.transpose(1, 2).flatten(2))
        return result


class _Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=False)
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.silu(self.gate_proj(x), inplace=True).mul_(self.up_proj(x))
        result: Tensor = self.down_proj(hidden)
        return result


class _Layer(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.self_attn = _Attention(config)
        self.mlp = _Mlp(config.hidden_size, config.intermediate_size)
        self.input_layernorm = _RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = _RmsNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Update the states ``[1, tokens, width]`` in place."""
        x += self.self_attn(self.input_layernorm(x), cos, sin)
        x += self.mlp(self.post_attention_layernorm(x))
