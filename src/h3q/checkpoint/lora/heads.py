"""Banks of PDD heads that arrive inside an adapter. Natively a bank is its first head, then offsets from it."""

from dataclasses import replace

from h3q.checkpoint.architecture import HEADS
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.checkpoint.lora.keys import Module, Target
from h3q.formats.layout import FLOATS

MAX_HEADS = 256
HEAD_TENSORS = tuple(f"{head}.{kind}" for head in HEADS for kind in ("weight", "bias"))

_SAMPLED_ROWS = 4  # of each head, to tell the forms apart


def with_native_bank(module: Module, target: Target, head_rows: int) -> Module:
    """Return a head's module with any replacement bank in the native form."""
    weight = module.tensors.get("set_weight")
    if weight is None or weight.dtype not in FLOATS or len(weight.shape) not in (2, 3) or not weight.count:
        return module
    has_head_axis = len(weight.shape) == 3
    tensors = dict(module.tensors)
    if has_head_axis:
        weight = replace(weight, shape=(weight.shape[0] * weight.shape[1], weight.shape[2]))
        tensors["set_weight"] = weight
    if "set_bias" in tensors:
        tensors["set_bias"] = replace(tensors["set_bias"], shape=(tensors["set_bias"].count,))

    count, remainder = divmod(weight.shape[0], head_rows)
    if remainder or not 1 < count <= MAX_HEADS:
        return replace(module, tensors=tensors)
    if has_head_axis or _holds_whole_heads(weight, head_rows, usual=target.diffusers_name):
        for role in ("set_weight", "set_bias"):
            if role in tensors and tensors[role].shape[0] == weight.shape[0]:
                tensors[role] = dit_layout.as_offsets(tensors[role], count)
    return replace(module, tensors=tensors)


def _holds_whole_heads(bank: Stored, head_rows: int, *, usual: bool) -> bool:
    """Tell the forms apart by their values: whole heads stay near the first, and offsets near zero.

    Converters disagree, and shapes can't tell. ``usual`` is the answer if the values don't either.
    """
    starts = range(0, bank.shape[0], head_rows)
    sample = Stored.stacked([bank.rows(start, start + min(_SAMPLED_ROWS, head_rows)) for start in starts])
    heads = sample.load().double().view(len(starts), -1)
    from_first = (heads[1:] - heads[0]).norm()
    from_zero = heads[1:].norm()
    if from_first < from_zero / 1.5:
        return True
    if from_zero < from_first / 1.5:
        return False
    return usual
