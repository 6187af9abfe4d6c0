"""Naming why a layer's values are wrong, by undoing each known mistake and seeing which one fits."""

from collections.abc import Mapping

from torch import Tensor

from h3q.arithmetic import ceil_div, relative_error
from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.errors import listing
from h3q.formats import codec
from h3q.formats.layout import is_rotation_size
from h3q.formats.tables import swizzle
from h3q.kernels.rotation import rotate

UNSWIZZLED = "its block scales are unswizzled"
_GROUPED_BY_HEAD = "wrong QKV order; its rows are grouped by head, as in the official shards"
_UNGROUPED_TWICE = "wrong QKV order, here or in the source; see --qkv-order"
_NIBBLE_FORMATS = ("nvfp4", "w4a4", "w4a8", "w6a8")
_LEAST_TOLERANCE = 0.15  # an unrotated weight with outliers is rounded more coarsely than a rotated one


def wrong_row_orders(layer: str, weight: Stored, head_dim: int) -> dict[str, Stored]:
    """Return the source's weight in each wrong row order, by the cause."""
    if layer.endswith(".qkv_proj"):
        return {
            _GROUPED_BY_HEAD: dit_layout.group_heads(weight, head_dim),
            _UNGROUPED_TWICE: dit_layout.ungroup_heads(weight, head_dim),
        }
    if layer.endswith(".fc1"):
        return {"its fc1 halves, gate and value, are swapped": dit_layout.swap_halves(weight)}
    return {}


def likely_cause(
    layer: Layer,
    tensors: Mapping[str, Tensor],
    rows: slice,
    source: Tensor,
    reordered: Mapping[str, Tensor],
    tolerance: float,
) -> str:
    """Return why a layer's ``rows`` differ from the source's. ``source`` and ``reordered`` hold them unrotated."""
    fmt = layer.format
    assert fmt is not None
    stored = codec.stored_rows(tensors, fmt, layer.shape)(rows)
    wanted = rotate(source, fmt.rotation)
    gain = float((stored * wanted).sum() / wanted.square().sum())

    # The error that would be left if each mistake were undone.
    errors = {cause: relative_error(stored, rotate(values, fmt.rotation)) for cause, values in reordered.items()}
    if fmt.name in _NIBBLE_FORMATS:
        errors["its nibbles are swapped"] = relative_error(_with_nibbles_swapped(layer, tensors, rows), wanted)
    mended = swizzled_rows(layer, tensors, rows)
    if mended is not None:
        errors[UNSWIZZLED] = relative_error(mended, wanted)
    for group in (1, 4, 16, 64, 256, 1024):
        if group != fmt.rotation and is_rotation_size(group, layer.shape[1]):
            errors[_rotation_mistake(fmt.rotation, group)] = relative_error(stored, rotate(source, group))
    if abs(gain - 1) > 0.01:
        errors[wrong_scale(gain)] = relative_error(stored, gain * wanted)

    if not stored.any():
        return "it is zero-filled, as in an unfinished download"
    fitting = {cause: error for cause, error in errors.items() if error <= max(tolerance, _LEAST_TOLERANCE)}
    if fitting:
        return min(fitting, key=fitting.__getitem__)
    if fmt.rotation > 1 and abs(gain) < 0.5 and _keeps_group_lengths(stored, wanted, fmt.rotation):
        return "it has the wrong rotation, such as a Sylvester Hadamard matrix in place of ConvRot's"
    if abs(gain - 1) < 0.5:
        return "it is partly damaged, too coarsely rounded, or from a fine-tuned or LoRA-merged source (see --lora)"
    return "it is damaged, or made from other weights than this source"


def swizzled_rows(layer: Layer, tensors: Mapping[str, Tensor], rows: slice) -> Tensor | None:
    """Return rows as they would decode if the scales were swizzled once more; None for formats that don't swizzle."""
    if layer.format is None or layer.format.name not in ("nvfp4", "mxfp8"):
        return None
    mended = {**tensors, "weight_scale": swizzle(tensors["weight_scale"])}
    return codec.stored_rows(mended, layer.format, layer.shape)(rows)


def wrong_scale(factor: float) -> str:
    """Describe scales that are off by a factor."""
    return f"its scales are {factor:.3g} times what they should be"


def row_list(rows: list[int]) -> str:
    """Describe some rows by their count and the first few."""
    count = "1 row" if len(rows) == 1 else f"{len(rows)} rows"
    return f"{count} ({listing([str(row) for row in rows])})"


def _with_nibbles_swapped(layer: Layer, tensors: Mapping[str, Tensor], rows: slice) -> Tensor:
    assert layer.format is not None
    codes = tensors["weight"].clone()
    nibble_columns = slice(0, ceil_div(layer.shape[1], 2))  # W6A8's top bits come after these
    pairs = codes[rows, nibble_columns]
    codes[rows, nibble_columns] = (pairs << 4) | ((pairs >> 4) & 15)
    return codec.stored_rows({**tensors, "weight": codes}, layer.format, layer.shape)(rows)


def _keeps_group_lengths(stored: Tensor, wanted: Tensor, group: int) -> bool:
    """Return whether each group of columns has the source's length, as after any rotation but not by chance."""
    ours = stored.unflatten(1, (-1, group)).norm(dim=2)
    theirs = wanted.unflatten(1, (-1, group)).norm(dim=2)
    return bool((ours - theirs).norm() < 0.25 * (theirs - theirs.mean()).norm())


def _rotation_mistake(declared: int, actual: int) -> str:
    if actual == 1:
        return "its rotation is missing, although the marker declares one"
    if declared == 1:
        return f"it has a rotation in groups of {actual}, which is missing from the marker"
    return f"it has the wrong rotation: groups of {actual}, where the marker says {declared}"
