"""Every trainer's way of spelling a key: which of H3's tensors it adapts, and what part it plays."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from h3q.checkpoint.architecture import Architecture
from h3q.checkpoint.io.stored import Stored
from h3q.checkpoint.layouts import dit as dit_layout
from h3q.formats.layout import Shape

_MAX_KEY_LENGTH = 500

_LORA = r"[._]lora(?:_linear_layer)?[._]"
_SLOT = r"(?:\.(?P<slot>(?!weight$|bias$)[^.]+))?"  # the name that PEFT gave the adapter
_WEIGHT = r"(?:\.weight)?"

# Each ending of a key, and its role. None means that the role is the group called `role`. The first match counts.
_ENDINGS = [
    (re.compile(rf"(?P<module>.+?){ending}"), role)
    for ending, role in [
        (rf"{_LORA}(?:A|down){_SLOT}{_WEIGHT}", "down"),
        (rf"{_LORA}(?:B|up){_SLOT}{_WEIGHT}", "up"),
        (rf"{_LORA}mid{_SLOT}{_WEIGHT}", "mid"),
        (rf"{_LORA}(?:B|up){_SLOT}\.bias", "up_bias"),
        (rf"\.(?P<role>lokr_w[12](?:_[ab])?|hada_w[12]_[ab]|[ab][12]|oft_blocks|rescale){_SLOT}{_WEIGHT}", None),
        (rf"\.(?:dora_scale|lora_magnitude_vector|magnitude){_SLOT}{_WEIGHT}", "magnitude"),
        (r"\.(?:alpha|lora_alpha|lora_linear)", "alpha"),
        (r"\.(?P<role>scale|lora_rank|reshape_weight|diff|diff_b|set_weight|set_bias)", None),
        (r"\.(?:w_norm|diff_param)", "diff"),
        (r"\.b_norm", "diff_b"),
        (r"\.set_param", "set_weight"),
        (rf"(?:\.base_layer|\.modules_to_save{_SLOT})?\.weight", "set_weight"),
        (rf"(?:\.base_layer|\.modules_to_save{_SLOT})?\.bias", "set_bias"),
    ]
]

# Names are compared with underscores for dots, since kohya and LyCORIS flatten them and converters guess the dots back.
_WRAPPERS = re.compile(
    r"(?:(?:peft_model|base_model|diffusion_model|model|module|pipe|dit|unet|lora|lycoris|_?orig_mod"
    r"|transformer_ref|transformer(?!_blocks))_+)*"
)
_WORD = re.compile(
    r"(?:(?:transformer|refiner)_blocks|token_refiner|time_embedder|context_embedder|final_(?:layer|norm)"
    r"|(?:video|audio)_patch_proj|(?:audio_)?proj_(?:in|out)|(?:qkv|[qkv]|out|adaln|condition)_proj"
    r"|to_(?:qkv|[qkv]|out|gate_compress)|norm_(?:[qk]|out)|[qk]_norm|(?:video|audio)_out|linear_[12]"
    r"|adaln_t_table|inv_freq)(?=_|$)|[^_]+"
)
_ALIASES = {r"\.processor\b": "", r"\.to_out(?!\.0)": ".to_out.0", r"\.to_qkv\b": ".qkv_proj"}
_ONE_OF_QKV = re.compile(r"\.attn\.(?:to_([qkv])|([qkv])_proj)\b")


@dataclass
class Module:
    """The tensors that an adapter holds for one of the trainer's modules."""

    written: str  # its name in the file
    name: str  # with dots, and without any wrapper's prefix
    slot: str | None = None
    tensors: dict[str, Stored] = field(default_factory=dict)  # by role
    keys: dict[str, str] = field(default_factory=dict)  # by role


class Target(NamedTuple):
    """The native tensor that a module adapts."""

    tensor: str
    shape: Shape
    qkv_part: int | None = None  # 0, 1 or 2, if the trainer keeps q, k and v apart
    swapped_halves: bool = False  # diffusers' fc1 has the value before the gate
    diffusers_name: bool = False


def group_by_module(tensors: Mapping[str, Stored]) -> tuple[list[Module], list[str]]:
    """Return an adapter's modules, and the keys that play no known part or repeat another's."""
    modules: dict[str, Module] = {}
    unused = []
    for key, tensor in tensors.items():
        parsed = _parse(key)
        if parsed is None:
            unused.append(key)
            continue
        written, role, slot = parsed
        name = _dotted(written)
        module = modules.setdefault(name, Module(written, name))
        if role in module.tensors:
            unused.append(key)
            continue
        module.tensors[role] = tensor
        module.keys[role] = key
        module.slot = module.slot or slot
    return list(modules.values()), unused


def _parse(key: str) -> tuple[str, str, str | None] | None:
    """Split a key into its module, its role and any PEFT adapter name."""
    if len(key) > _MAX_KEY_LENGTH:
        return None
    for pattern, role in _ENDINGS:
        if match := pattern.fullmatch(key):
            return match["module"], role or match["role"], match.groupdict().get("slot")
    return None


def _dotted(module: str) -> str:
    flat = _WRAPPERS.sub("", module.replace(".", "_"), count=1)
    name = ".".join(_WORD.findall(flat))
    for alias, usual in _ALIASES.items():
        name = re.sub(alias, usual, name)
    return name


def tensor_shapes(architecture: Architecture) -> dict[str, Shape]:
    """Return the shape of every tensor of a float model."""
    weights = {f"{layer}.weight": shape for layer, shape in architecture.linears().items()}
    return weights | architecture.other_tensors()


def find_target(module: str, shapes: Mapping[str, Shape]) -> Target | None:
    """Return the tensor that a module's name stands for: its weight, unless the name is already a tensor's."""
    native = dit_layout.native_name(f"{module}.")[:-1]
    is_diffusers = native != module
    qkv_part = None
    if match := _ONE_OF_QKV.search(native):
        qkv_part = "qkv".index(match[1] or match[2])
        native = _ONE_OF_QKV.sub(".attn.qkv_proj", native)
    for tensor in (f"{native}.weight", native):
        if tensor in shapes:
            return Target(tensor, shapes[tensor], qkv_part, ".ff.net.0." in module, is_diffusers)
    return None
