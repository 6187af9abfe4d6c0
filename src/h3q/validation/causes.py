"""Naming why a layer's values are wrong, by undoing each known mistake and seeing which one fits."""

from collections.abc import Mapping

from torch import Tensor

from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.errors import listing
from h3q.formats import codec
from h3q.formats.layout import is_rotation_size
from h3q.formats.tables import swizzle
from h3q.kernels.rotation import rotate

UNSWIZZLED = "its block scales are unswizzled"


def row_orders(layer: str, weight: Stored, head_dim: int) -> dict[str, Stored]:
    """The source's weight in each wrong row order, by the cause."""
    if layer.endswith(".qkv_proj"):
        return {
            "wrong QKV order; its rows are grouped by head, as in the official shards": dit_layout.group_heads(
                weight, head_dim
            ),
            "wrong QKV order, here or in the source; see --qkv-order": dit_layout.ungroup_heads(weight, head_dim),
        }
    return (
        {"its fc1 halves, gate and value, are swapped": dit_layout.swap_halves(weight)}
        if layer.endswith(".fc1")
        else {}
    )


def likely_cause(
    layer: Layer,
    tensors: Mapping[str, Tensor],
    rows: slice,
    source: Tensor,
    reordered: Mapping[str, Tensor],
    tolerance: float,
) -> str:
    """``source`` and each of ``reordered`` hold just ``rows``, not rotated."""
    fmt = layer.format
    assert fmt is not None

    stored, wanted = codec.stored_rows(tensors, fmt, layer.shape)(rows), rotate(source, fmt.rotation)
    guesses = {cause: (stored, rotate(values, fmt.rotation)) for cause, values in reordered.items()}
    if fmt.name in ("nvfp4", "w4a4", "w4a8", "w6a8"):
        codes, low = tensors["weight"].clone(), slice(0, -(-layer.shape[1] // 2))
        codes[rows, low] = codes[rows, low] << 4 | codes[rows, low] >> 4 & 15
        guesses["its nibbles are swapped"] = (
            codec.stored_rows({**tensors, "weight": codes}, fmt, layer.shape)(rows),
            wanted,
        )
    if (mended := swizzled_rows(layer, tensors, rows)) is not None:
        guesses[UNSWIZZLED] = mended, wanted
    for group in (1, 4, 16, 64, 256, 1024):
        if group != fmt.rotation and is_rotation_size(group, layer.shape[1]):
            guesses[_rotation_mistake(fmt.rotation, group)] = stored, rotate(source, group)
    factor = float((stored * wanted).sum() / wanted.square().sum())
    if abs(factor - 1) > 0.01:
        guesses[wrong_scale(factor)] = stored, factor * wanted

    errors = {cause: float(((a - b).norm() / b.norm()).nan_to_num(1)) for cause, (a, b) in guesses.items()}
    # An unrotated weight with outliers is rounded more coarsely than a rotated one, hence the floor.
    if errors and errors[best := min(errors, key=errors.__getitem__)] <= max(tolerance, 0.15):
        return best
    if not stored.any():
        return "it is zero-filled, as in an unfinished download"
    if fmt.rotation > 1 and abs(factor) < 0.5:
        # Any other orthogonal matrix keeps each run's length, which unrelated weights don't.
        ours, theirs = (x.unflatten(1, (-1, fmt.rotation)).norm(dim=2) for x in (stored, wanted))
        if (ours - theirs).norm() < 0.25 * (theirs - theirs.mean()).norm():
            return "it has the wrong rotation, such as a Sylvester Hadamard matrix in place of ConvRot's"
    if abs(factor - 1) < 0.5:
        return "it is partly damaged, too coarsely rounded, or from a fine-tuned or LoRA-merged source"
    return "it is damaged, or made from other weights than this source"


def swizzled_rows(layer: Layer, tensors: Mapping[str, Tensor], rows: slice) -> Tensor | None:
    """The rows as they would decode if the scales were swizzled once more; None for formats that don't swizzle."""
    if layer.format is None or layer.format.name not in ("nvfp4", "mxfp8"):
        return None
    mended = {**tensors, "weight_scale": swizzle(tensors["weight_scale"])}
    return codec.stored_rows(mended, layer.format, layer.shape)(rows)


def wrong_scale(factor: float) -> str:
    return f"its scales are {factor:.3g} times what they should be"


def _rotation_mistake(declared: int, actual: int) -> str:
    if actual == 1:
        return "its rotation is missing, although the marker declares one"
    if declared == 1:
        return f"it has a rotation in groups of {actual}, which is missing from the marker"
    return f"it has the wrong rotation: groups of {actual}, where the marker says {declared}"


def row_list(rows: list[int]) -> str:
    return f"{len(rows)} row{'s' * (len(rows) > 1)} ({listing([str(row) for row in rows])})"
