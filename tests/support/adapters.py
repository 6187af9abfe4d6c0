"""Small models and adapters of every kind, with the weights that each should give written out."""

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from h3q.checkpoint.apply_loras import adapt, merged
from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.lora import read_loras
from h3q.checkpoint.source import open_checkpoint
from h3q.checkpoint.synthetic import random_checkpoint

RANK = 4
HEAD_DIM = 128
SMALL = Architecture(
    num_layers=2,
    token_refiner_num_layers=1,
    hidden_size=64,
    num_attention_heads=2,
    ffn_hidden_size=64,
    text_dim=32,
    timestep_input_dim=32,
    time_embed_hidden_size=48,
    time_embed_dim=24,
)
COLUMN_RMS = {
    "fl2va": [0.2212, 0.0654, 0.02331, 0.01468, 0.001461, 0.0004659, 0.0001241, 6.452e-5],
    "ref2va": [0.2228, 0.06526, 0.02352, 0.01437, 0.001405, 0.0005353, 0.0001204, 6.597e-5],
}
SIGNS = {"fl2va": [1, 1, -1, -1, -1, -1, -1, -1], "ref2va": [1, 1, 1, -1, 1, 1, -1, 1]}


def small_model():
    """The FP32 tensors of an unpruned transformer."""
    return {name: tensor.load().float() for name, tensor in random_checkpoint(SMALL).tensors.items()}


def save(tensors, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def merged_tensors(model, *loras, unpruned=None):
    """Every tensor of a float model once h3q has merged these adapters into it."""
    checkpoint = open_checkpoint(model, "native")
    result = merged(*adapt(checkpoint, read_loras(loras, checkpoint), unpruned), exact=set())
    return {name: tensor.load() for name, tensor in result.tensors.items()}


def keyed(module, tensors):
    return {f"{module}.{ending}": tensor for ending, tensor in tensors.items()}


def _random(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


# Each kind takes a weight, and returns its tensors by the ending of their keys, and the weight at strength 1.


def lora(weight):
    outputs, inputs = weight.shape
    up, down = 0.3 * _random(outputs, RANK), _random(RANK, inputs)
    return {"lora_up.weight": up, "lora_down.weight": down, "alpha": torch.tensor(2.0)}, weight + up @ down / 2


def lora_with_mid(weight):
    tensors, _ = lora(weight)
    mid = _random(RANK, RANK)
    expected = weight + tensors["lora_up.weight"] @ mid @ tensors["lora_down.weight"] / 2
    as_convolutions = {key: tensors[key][..., None, None] for key in ("lora_up.weight", "lora_down.weight")}
    return tensors | as_convolutions | {"lora_mid.weight": mid[..., None, None]}, expected


def lokr_whole(weight):
    outer, inner = 0.3 * _random(4, 2), _random(weight.shape[0] // 4, weight.shape[1] // 2)
    return {"lokr_w1": outer, "lokr_w2": inner, "alpha": torch.tensor(1e10)}, weight + torch.kron(outer, inner)


def lokr_factored(weight):
    w1_a, w1_b = _random(8, 2), _random(2, 4)
    w2_a, w2_b = _random(weight.shape[0] // 8, RANK), _random(RANK, weight.shape[1] // 4)
    tensors = {"lokr_w1_a": w1_a, "lokr_w1_b": w1_b, "lokr_w2_a": w2_a, "lokr_w2_b": w2_b, "alpha": torch.tensor(1)}
    return tensors, weight + torch.kron(w1_a @ w1_b, w2_a @ w2_b) / RANK


def loha(weight):
    a1, a2 = _random(2, weight.shape[0], RANK)
    b1, b2 = _random(2, RANK, weight.shape[1])
    tensors = {"hada_w1_a": a1, "hada_w1_b": b1, "hada_w2_a": a2, "hada_w2_b": b2, "alpha": torch.tensor(8.0)}
    return tensors, weight + 2 * (a1 @ b1) * (a2 @ b2)


def glora(weight, names=("a1", "a2", "b1", "b2")):
    outputs, inputs = weight.shape
    factors = _random(inputs, RANK), _random(RANK, inputs), _random(outputs, RANK), _random(RANK, inputs)
    tensors = {f"{name}.weight": factor for name, factor in zip(names, factors, strict=True)}
    expected = weight + (weight @ factors[0] @ factors[1] + factors[2] @ factors[3]) / RANK
    return tensors | {"alpha": torch.tensor(1.0)}, expected


def glora_old(weight):
    return glora(weight, names=("a2", "a1", "b2", "b1"))


def _cayley(blocks, max_norm):
    skew = blocks - blocks.mT
    skew = skew * min(1, max_norm / skew.norm())
    identity = torch.eye(blocks.shape[-1])
    return (identity + skew) @ (identity - skew).inverse()


def oft(weight):
    blocks = 0.3 * _random(len(weight) // 8, 8, 8)
    rotation = torch.block_diag(*_cayley(blocks, 1.0))
    return {"oft_blocks": blocks, "alpha": torch.tensor(1.0)}, rotation.T @ weight


def boft(weight):
    blocks, rescale = 0.1 * _random(3, len(weight) // 4, 4, 4), 0.8 + 0.4 * torch.rand(len(weight), 1)
    expected = weight
    for stage, rotations in enumerate(_cayley(blocks, torch.inf)):
        order = torch.arange(len(weight)).view(-1, 2, 2 ** (stage + 1)).transpose(1, 2).flatten()
        permutation = torch.eye(len(weight))[order]
        expected = permutation.T @ torch.block_diag(*rotations) @ permutation @ expected
    return {"oft_blocks": blocks, "rescale": rescale, "alpha": torch.tensor(0.0)}, rescale * expected


def _dora(kind, weight, dim, ending="dora_scale"):
    tensors, adapted = kind(weight)
    norms = adapted.norm(dim=dim, keepdim=True)
    magnitude = norms * (0.7 + 0.6 * torch.rand_like(norms))
    stored = magnitude if ending == "dora_scale" else magnitude.flatten()
    return tensors | {ending: stored}, adapted * magnitude / norms


def diff(weight):
    change = 0.3 * _random(*weight.shape)
    return {"diff": change}, weight + change


def set_weight(weight):
    new = _random(*weight.shape)
    return {"set_weight": new}, new


KINDS = {
    "lora": lora,
    "lora with mid": lora_with_mid,
    "lokr whole": lokr_whole,
    "lokr factored": lokr_factored,
    "loha": loha,
    "glora": glora,
    "glora old": glora_old,
    "oft": oft,
    "boft": boft,
    "dora rows": lambda weight: _dora(lora, weight, 1),
    "dora columns": lambda weight: _dora(lora, weight, 0),
    "dora peft": lambda weight: _dora(lora, weight, 1, "lora_magnitude_vector"),
    "dora ai-toolkit": lambda weight: _dora(lora, weight, 1, "magnitude"),
    "dora lokr columns": lambda weight: _dora(lokr_factored, weight, 0),
    "diff": diff,
    "set": set_weight,
}


def adapter_for(tensors, layers, kind=lora):
    """An adapter of these layers under ComfyUI's names, and the model with it merged."""
    adapter, expected = {}, dict(tensors)
    for layer in layers:
        parts, expected[f"{layer}.weight"] = kind(tensors[f"{layer}.weight"].float())
        adapter |= keyed(f"diffusion_model.{layer}", parts)
    return adapter, expected


# Time curves


def time_embedding(tensors, rows=1025):
    half = tensors["time_embedder.proj_in.weight"].shape[1] // 2
    angles = torch.linspace(0, 1, rows).double()[:, None] * 10000 ** (-torch.arange(half).double() / half)
    x = torch.cat((angles.cos(), angles.sin()), dim=1)
    for layer in ("time_embedder.proj_in", "time_embedder.proj_out"):
        if f"{layer}.weight" in tensors:
            x = F.silu(F.linear(x, tensors[f"{layer}.weight"].double(), tensors[f"{layer}.bias"].double()))
    return x


def with_published_curve(tensors, variant):
    """The model with a time embedder whose principal coordinates have a published table's RMS."""
    first = {"time_embedder.proj_in.weight": 30 * tensors["time_embedder.proj_in.weight"]}
    first["time_embedder.proj_in.bias"] = -first["time_embedder.proj_in.weight"][:, :16].sum(1)
    hidden = time_embedding(first)
    _, lengths, axes = torch.linalg.svd(hidden - hidden.mean(0), full_matrices=False)
    directions = torch.linalg.qr(torch.randn(SMALL.time_embed_dim, 8).double()).Q
    weight = directions * (torch.tensor(COLUMN_RMS[variant]) * 1025**0.5 / lengths[:8]) @ axes[:8]
    bias = 15 - weight @ hidden.mean(0)  # where SiLU is the identity
    second = {"time_embedder.proj_out.weight": weight.float(), "time_embedder.proj_out.bias": bias.float()}
    return tensors | first | second


def pruned(tensors, signs, rows=1025):
    """The model pruned in FP32 to a table whose first row has these signs."""
    curve = time_embedding(tensors, rows)
    mean = curve.mean(0)
    axes = torch.linalg.svd(curve - mean, full_matrices=False).Vh[: len(signs)]
    axes = axes * (torch.tensor(signs) * (axes @ (curve[0] - mean)).sign())[:, None]
    result = {name: tensor for name, tensor in tensors.items() if not name.startswith("time_embedder.")}
    result["adaln_t_table"] = ((curve - mean) @ axes.T).float()
    for name in tensors:
        if name.endswith("adaln_proj.linear.weight"):
            bias = name.replace(".weight", ".bias")
            result[name] = (tensors[name].double() @ axes.T).float()
            result[bias] = (tensors[bias] + tensors[name].double() @ mean).float()
    return result


def modulation(tensors, layer="blocks.0.adaln_proj.linear"):
    """One AdaLN projection's output at 1025 times."""
    inputs = tensors["adaln_t_table"].double() if "adaln_t_table" in tensors else time_embedding(tensors)
    return F.linear(inputs, tensors[f"{layer}.weight"].double(), tensors[f"{layer}.bias"].double())
