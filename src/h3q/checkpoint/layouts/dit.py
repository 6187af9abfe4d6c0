"""The transformer's tensor names and row orders in other programs, and how they map to ComfyUI's native ones."""

import re
import struct

from h3q.checkpoint.io.stored import Stored, bytes_of

_DIFFUSERS_TO_NATIVE = [
    (re.compile(old), new)
    for old, new in {
        r"^proj_in\.": "video_patch_proj.",
        r"^audio_proj_in\.": "audio_patch_proj.",
        r"^context_embedder\.": "condition_proj.",
        r"^time_embedder\.linear_1\.": "time_embedder.proj_in.",
        r"^time_embedder\.linear_2\.": "time_embedder.proj_out.",
        r"^time_embedder\.table$": "adaln_t_table",
        r"^transformer_blocks\.": "blocks.",
        r"^token_refiner\.refiner_blocks\.": "token_refiner.blocks.",
        r"\.attn\.norm_([qk])\.": r".attn.\1_norm.",
        r"\.attn\.to_out\.0\.": ".attn.out_proj.",
        r"\.ff\.net\.0\.proj\.": ".mlp.fc1.",
        r"\.ff\.net\.2\.": ".mlp.fc2.",
        r"\.adaln_proj\.folded_bias$": ".adaln_proj.linear.bias",
        r"^norm_out\.folded_bias$": "final_layer.adaln_proj.linear.bias",
        r"^norm_out\.norm\.": "final_layer.norm.",
        r"^norm_out\.linear\.": "final_layer.adaln_proj.linear.",
        r"^proj_out\.": "final_layer.video_out.",
        r"^audio_proj_out\.": "final_layer.audio_out.",
    }.items()
]


def native_name(name: str) -> str:
    """Return the native name for one of diffusers'. Separate Q, K and V keep theirs."""
    for old, new in _DIFFUSERS_TO_NATIVE:
        name = old.sub(new, name)
    return name


def swapped_halves(row_count: int) -> list[range]:
    """Return the ranges of rows that put a layer's second half first."""
    half = row_count // 2
    return [range(half, row_count), range(half)]


def ungrouped_heads(row_count: int, head_dim: int) -> list[range]:
    """Return the ranges of rows that turn q, k and v for each head into all q, all k, all v."""
    starts = [start for part in range(3) for start in range(part * head_dim, row_count, 3 * head_dim)]
    return [range(start, start + head_dim) for start in starts]


def take_rows(tensor: Stored, ranges: list[range]) -> Stored:
    """Return ranges of a tensor's rows, in the order given."""
    return Stored.stacked([tensor.rows(rows.start, rows.stop) for rows in ranges])


def swap_halves(tensor: Stored) -> Stored:
    """Return a tensor with the second half of its rows first."""
    return take_rows(tensor, swapped_halves(tensor.shape[0]))


def ungroup_heads(tensor: Stored, head_dim: int) -> Stored:
    """Turn rows that are q, k and v for each head into all q, all k, all v."""
    return take_rows(tensor, ungrouped_heads(tensor.shape[0], head_dim))


def group_heads(tensor: Stored, head_dim: int) -> Stored:
    """Turn rows that are all q, all k, all v into q, k and v for each head."""
    third = tensor.shape[0] // 3
    starts = [part * third + start for start in range(0, third, head_dim) for part in range(3)]
    return take_rows(tensor, [range(start, start + head_dim) for start in starts])


def as_offsets(bank: Stored, heads: int) -> Stored:
    """Turn a bank of whole PDD heads, as FastVideo stores it, into ComfyUI's: the first head, then offsets from it."""

    def subtract() -> bytes:
        offsets = bank.load().float().view(heads, -1)
        offsets[1:] -= offsets[0]
        return bytes(bytes_of(offsets))

    return Stored.computed("F32", bank.shape, subtract)


def inverse_frequencies(count: int, theta: float = 10000.0) -> Stored:
    """Return ``rope.inv_freq``, rounded at the same two points as diffusers' FP32 formula."""
    floats = struct.Struct(f"<{count}f")
    powers = floats.unpack(floats.pack(*(theta ** (i / count) for i in range(count))))
    return Stored.computed("F32", (count,), lambda: floats.pack(*(1 / power for power in powers)))
