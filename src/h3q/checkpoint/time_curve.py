"""The curve that the time embedding traces, which is all that AdaLN sees of the timestep."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from h3q.checkpoint.inventory import inventory_of_tensors
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.quant_metadata import read_quant_metadata
from h3q.errors import H3QError
from h3q.formats import codec
from h3q.formats.layout import FLOATS
from h3q.kernels.elementwise import chunk_slices

TABLE = "adaln_t_table"
TIME_EMBEDDER = ("time_embedder.proj_in", "time_embedder.proj_out")

_VALUES_AT_A_TIME = 2**19


def time_features(t: Tensor, width: int) -> Tensor:
    """Return the sinusoidal features of each time, which are the time embedder's input."""
    steps = torch.arange(width // 2, device=t.device, dtype=t.dtype)
    angles = t[:, None] * torch.exp(-math.log(10000.0) * steps / (width // 2))
    return torch.cat((angles.cos(), angles.sin()), dim=1)


def interpolate(table: Tensor, t: Tensor) -> Tensor:
    """Return a table's value at each time from 0 to 1, by linear interpolation between its rows."""
    position = t.clamp(0, 1) * (len(table) - 1)
    row = position.floor().long().clamp(max=len(table) - 2)
    return torch.lerp(table[row], table[row + 1], (position - row)[:, None])


def curve(tensors: Mapping[str, Stored], t: Tensor, metadata: Mapping[str, str] | None = None) -> Tensor:
    """Return the input of a pruned or unpruned model's AdaLN projections at each time, in FP64.

    ``metadata`` matters only where it says how the time embedder is quantized.
    """
    if TABLE in tensors:
        return interpolate(tensors[TABLE].load().double(), t.double())
    return embed(load_time_embedder(tensors, metadata or {}), t)


def load_time_embedder(tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> dict[str, Tensor]:
    """Load the time embedder's weights and biases as floats, by name."""
    loaded = {}
    inputs = tensors["time_embedder.proj_in.weight"].shape[1]
    for layer in TIME_EMBEDDER:
        loaded[f"{layer}.weight"] = _float_weight(tensors, metadata, layer, inputs)
        loaded[f"{layer}.bias"] = tensors[f"{layer}.bias"].load()
        inputs = len(loaded[f"{layer}.bias"])
    return loaded


def embed(time_embedder: Mapping[str, Tensor], t: Tensor) -> Tensor:
    """Return the SiLU of each time's embedding, in FP64."""
    x = time_features(t.double(), time_embedder["time_embedder.proj_in.weight"].shape[1])
    for layer in TIME_EMBEDDER:
        x = F.silu(F.linear(x, time_embedder[f"{layer}.weight"].double(), time_embedder[f"{layer}.bias"].double()))
    return x


def principal_basis(points: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return a curve's mean, and up to ``rank`` principal axes as rows, turned so that the curve starts positive."""
    mean = points.mean(0, keepdim=True)
    centred = (points - mean).nan_to_num()
    basis: Tensor = torch.linalg.svd(centred, full_matrices=False).Vh[:rank]
    starts_negative = basis @ centred[0] < 0
    return mean, torch.where(starts_negative[:, None], -basis, basis)


def project(weight: Stored, inputs: Tensor) -> Tensor:
    """Return ``weight @ inputs.T`` in FP64, reading a few rows of the weight at a time."""
    chunks = chunk_slices(weight.shape[0], max(1, _VALUES_AT_A_TIME // weight.shape[1]))
    return torch.cat([weight.rows(rows.start, rows.stop).load().double() @ inputs.T for rows in chunks])


def _float_weight(tensors: Mapping[str, Stored], metadata: Mapping[str, str], name: str, inputs: int) -> Tensor:
    """Load a layer's weight, dequantizing it if need be."""
    weight = tensors[f"{name}.weight"]
    if weight.dtype in FLOATS:
        return weight.load()
    own_tensors = {key: tensor for key, tensor in tensors.items() if key.startswith(f"{name}.")}
    outputs = tensors[f"{name}.bias"].count
    declared = read_quant_metadata(own_tensors, dict(metadata))
    layer = inventory_of_tensors(declared, {name: (outputs, inputs)}, {f"{name}.bias": (outputs,)}).layers.get(name)
    if layer is None or layer.format is None:
        raise H3QError(f"{name} is {weight}, in no format that h3q knows. Use another file of this model.")
    return codec.decode(layer.load("cpu"), layer.format, layer.shape)
