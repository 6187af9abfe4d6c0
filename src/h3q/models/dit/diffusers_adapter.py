"""What diffusers reads from a transformer, and checks of what it passes to one."""

from types import SimpleNamespace

from torch import Tensor

from h3q.checkpoint.architecture import MODALITIES, PATCH, Architecture
from h3q.errors import H3QError
from h3q.models.linear import Linear


def diffusers_config(arch: Architecture) -> SimpleNamespace:
    return SimpleNamespace(
        patch_size=PATCH,
        in_channels=arch.latents_dim,
        audio_in_channels=arch.audio_latents_dim,
        text_dim=arch.text_dim,
        hidden_size=arch.hidden_size,
        ffn_dim=arch.ffn_hidden_size,
        num_layers=arch.num_layers,
        num_refiner_layers=arch.token_refiner_num_layers,
        num_attention_heads=arch.num_attention_heads,
        attention_head_dim=arch.attention_head_dim,
    )


def check_rows(timestep: Tensor, timestep_indices: Tensor, token_tags: Tensor, position_ids: Tensor) -> None:
    tokens = len(position_ids)
    if position_ids.shape != (tokens, 3) or not token_tags.shape == timestep_indices.shape == (tokens,):
        raise H3QError("position_ids must be [tokens, 3], and token_tags and timestep_indices [tokens].")
    if timestep.ndim != 1 or not timestep.isfinite().all():
        raise H3QError("timestep must be a vector of the distinct, finite values of t.")
    _check_range("timestep_indices", timestep_indices, len(timestep))
    _check_range("token_tags", token_tags, MODALITIES)


def check_stream(name: str, rows: Tensor, batch: int, indices: Tensor, layer: Linear, tokens: int) -> None:
    if rows.shape != (wanted := (batch, len(indices), layer.shape[1])):
        raise H3QError(f"{name} is {list(rows.shape)}, but this checkpoint and layout need {list(wanted)}.")
    _check_range(f"the indices of {name}", indices, tokens)


def _check_range(name: str, values: Tensor, limit: int) -> None:
    """The kernels don't check bounds."""
    if ((values < 0) | (values >= limit)).any():
        raise H3QError(f"{name} must be from 0 to {limit - 1}.")
