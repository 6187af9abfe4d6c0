"""Unpacking GGUF's common block types. The gguf package defines them, and serves as the twin."""

from typing import NamedTuple

import torch
from torch import Tensor

from h3q.kernels.backend import kernel_for

# The types that have a kernel, and the number of values in a block of each.
BLOCK_VALUES = {
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"), 32),
    **dict.fromkeys(("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"), 256),
}


class GgufBlocks(NamedTuple):
    """A weight in one of the types of ``BLOCK_VALUES``, whose rows are whole blocks."""

    blocks: Tensor  # [rows, blocks in a row, bytes in a block], uint8
    type: str

    @property
    def columns(self) -> int:
        return self.blocks.shape[1] * BLOCK_VALUES[self.type]

    def rows(self, rows: slice) -> "GgufBlocks":
        """Return a slice of the rows."""
        return self._replace(blocks=self.blocks[rows])


def unpack_gguf(weight: GgufBlocks) -> Tensor:
    """Return the weight as ``[rows, columns]`` in FP32."""
    if weight.blocks.numel() and kernel_for("unpack_gguf", weight.blocks.device):
        from h3q.kernels.triton import gguf_blocks as kernel

        return kernel.unpack_gguf(weight)
    return unpack_gguf_torch(weight)


def unpack_gguf_torch(weight: GgufBlocks) -> Tensor:
    """The twin of ``unpack_gguf``. It works on the CPU, wherever the weight is."""
    import gguf

    values = gguf.dequantize(weight.blocks.flatten(1).cpu().numpy(), gguf.GGMLQuantizationType[weight.type])
    return torch.from_numpy(values).to(weight.blocks.device)
