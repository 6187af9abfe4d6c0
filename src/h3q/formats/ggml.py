"""GGUF's block types. The gguf package defines them; on a GPU, diffusers' PyTorch versions do the same sums."""

import logging
from collections.abc import Callable
from functools import cache

import gguf
import torch
from torch import Tensor

from h3q.errors import H3QError

log = logging.getLogger(__name__)


def decode_rows(blocks: Tensor, name: str, rows: slice, k: int) -> Tensor:
    """FP32 rows of k columns out of ``[blocks, bytes]``. A block may span two rows."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    first, skip = divmod(rows.start * k, values)
    blocks = blocks[first : -(-rows.stop * k // values)]
    if blocks.is_cuda and (dequantize := _on_gpu(kind)):
        flat: Tensor = dequantize(blocks, values, size, torch.float32)
    else:
        try:
            flat = torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), kind)).to(blocks.device)
        except NotImplementedError:
            raise H3QError(f"the gguf package can't decode {name}. Use a file of another type, such as Q4_K.") from None
    return flat.flatten()[skip : skip + (rows.stop - rows.start) * k].view(-1, k)


@cache
def _on_gpu(kind: gguf.GGMLQuantizationType) -> Callable[..., Tensor] | None:
    from diffusers.quantizers.gguf.utils import dequantize_functions

    if kind not in dequantize_functions:
        log.warning("%s weights are dequantized on the CPU at every step, which is very slow", kind.name)
    function: Callable[..., Tensor] | None = dequantize_functions.get(kind)
    return function
