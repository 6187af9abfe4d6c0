"""The text encoder's token embedding, which stays in its file."""

import torch
from torch import Tensor, nn

from h3q.checkpoint.inventory import Layer
from h3q.checkpoint.layouts.component_rows import select_rows
from h3q.formats import codec

EMBEDDING = "language_model.embed_tokens"


class StoredEmbedding(nn.Module):
    """An embedding in any format that reads only its tokens' rows, out of a table of up to 1.6 GB."""

    def __init__(self, table: Layer, dtype: torch.dtype) -> None:
        super().__init__()
        self.table = table
        self.dtype = dtype

    def forward(self, ids: Tensor) -> Tensor:
        if not ids.numel():
            return ids.new_empty((*ids.shape, self.table.shape[1]), dtype=self.dtype)
        tokens, row_of_id = ids.unique(return_inverse=True)
        rows = select_rows(self.table, [range(token, token + 1) for token in tokens.tolist()])
        tensors = rows.load(ids.device)
        vectors = codec.decode(tensors, rows.format, rows.shape) if rows.format else tensors["weight"]
        return vectors.to(self.dtype)[row_of_id]
