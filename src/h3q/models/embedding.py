"""The text encoder's token embedding, which stays in its file."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.io.stored import Stored
from h3q.formats import codec

EMBEDDING = "language_model.embed_tokens"


class StoredEmbedding(nn.Module):
    """An embedding that reads just its tokens' rows, out of a table of 1.6 GB."""

    def __init__(self, table: Layer, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.dtype = table, dtype

    def forward(self, ids: Tensor) -> Tensor:
        tokens, places = ids.unique(return_inverse=True)
        count, width = self.table.shape

        def gathered(tensor: Stored) -> Stored:
            by_row = tensor.shape[:1] == (count,)
            return Stored.stacked([tensor.rows(token, token + 1) for token in tokens.tolist()]) if by_row else tensor

        stored = {suffix: gathered(tensor) for suffix, tensor in self.table.tensors.items()}
        rows, fmt = replace(self.table, tensors=stored).load(ids.device), self.table.format
        return (codec.decode(rows, fmt, (len(tokens), width)) if fmt else rows["weight"]).to(self.dtype)[places]
