"""How each quantized format is declared, and which tensors it stores. Needs no PyTorch."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from h3q.arithmetic import round_up
from h3q.errors import H3QError

MARKER = "comfy_quant"
FLOATS = ("BF16", "F16", "F32", "F64")
WRITABLE = ("int8", "fp8", "nvfp4", "w4a8")
COMFY_NAMES = {
    "int8": "int8_tensorwise",
    "fp8": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "nvfp4": "nvfp4",
    "mxfp8": "mxfp8",
    "w4a4": "convrot_w4a4",
    "w4a8": "asym_w4a8_int8",
    "w6a8": "w6a8_int8",
}
Shape = tuple[int, ...]


class Slot(NamedTuple):
    """What one tensor may be. The first dtype and shape are the ones h3q writes."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    optional: bool = False


_SCALE_DTYPES = ("F32", "BF16", "F16")
_ONE_SCALE = Slot(_SCALE_DTYPES, ((), (1,), (1, 1)))
_INPUT_SCALE = _ONE_SCALE._replace(optional=True)


@dataclass(frozen=True)
class Format:
    name: str  # a key of COMFY_NAMES, or a GGUF type such as Q4_K
    rotation: int = 1  # the ConvRot group; 1 is no rotation
    full_precision: bool = False  # dequantize the weight and leave activations alone
    group: int = 16  # columns that share a relative scale in W4A8 and W6A8

    @property
    def is_gguf(self) -> bool:
        return self.name not in COMFY_NAMES

    def slots(self, n: int, k: int) -> dict[str, Slot]:
        """The tensors under ``<layer>.`` for a weight of n outputs and k inputs."""
        if not is_rotation_size(self.rotation, k):
            raise H3QError(f"its rotation group {self.rotation} is not a power of 4 that divides its {k} inputs")
        if self.name in ("w4a4", "w4a8", "w6a8") and (k % 16 or k % self.group):
            raise H3QError(f"{self.name} in groups of {self.group} doesn't fit its {k} inputs")
        match self.name:
            case "int8":
                scale = Slot(_SCALE_DTYPES, ((n, 1), (n,), *_ONE_SCALE.shapes))
                return {"weight": Slot(("I8",), ((n, k),)), "weight_scale": scale, "input_scale": _INPUT_SCALE}
            case "fp8" | "fp8_e5m2":
                weight = Slot(("F8_E4M3" if self.name == "fp8" else "F8_E5M2",), ((n, k),))
                return {"weight": weight, "weight_scale": _ONE_SCALE, "input_scale": _INPUT_SCALE}
            case "nvfp4":
                return {
                    "weight": Slot(("U8",), ((round_up(n, 16), round_up(k, 16) // 2),)),
                    "weight_scale": Slot(("F8_E4M3", "U8"), (swizzled_shape(n, k, 16),)),
                    "weight_scale_2": _ONE_SCALE,
                    "input_scale": _INPUT_SCALE,
                    "pre_quant_scale": Slot(FLOATS, ((k,),), optional=True),
                }
            case "mxfp8":
                return {
                    "weight": Slot(("F8_E4M3",), ((round_up(n, 32), round_up(k, 32)),)),
                    "weight_scale": Slot(("F8_E8M0", "U8"), (swizzled_shape(n, k, 32),)),
                    "input_scale": _INPUT_SCALE,
                }
            case "w4a4":
                return {"weight": Slot(("I8",), ((n, k // 2),)), "weight_scale": Slot(_SCALE_DTYPES, ((n,), (n, 1)))}
            case "w4a8" | "w6a8":
                return {
                    "weight": Slot(("I8",), ((n, k // 2 if self.name == "w4a8" else 3 * k // 4),)),
                    "weight_s_rel": Slot(("F8_E4M3", "U8", "F32"), ((n, k // self.group),)),
                    "weight_s_channel": Slot(_SCALE_DTYPES, ((n,),)),
                } | ({"weight_codebook": Slot(_SCALE_DTYPES, ((16,),), optional=True)} if self.name == "w4a8" else {})
            case _:
                return {"weight": Slot((self.name,), ((n, k),))}

    def written(self, n: int, k: int) -> dict[str, Slot]:
        """The slots that h3q's encoder fills."""
        return {name: slot for name, slot in self.slots(n, k).items() if not slot.optional or name == "weight_codebook"}

    def marker(self) -> bytes:
        """As ComfyUI writes it, with every group size stated, since stable-diffusion.cpp has no defaults."""
        fields: dict[str, Any] = {"format": COMFY_NAMES[self.name]}
        if self.name == "int8" and self.rotation > 1:
            fields |= {"convrot": True, "convrot_groupsize": self.rotation}
        if self.name == "w4a8":
            fields |= {"group_size": self.group, "convrot_groupsize": self.rotation}
        if self.full_precision:
            fields["full_precision_matrix_mult"] = True
        return json.dumps(fields).encode()


def swizzled_shape(n: int, k: int, run: int) -> Shape:
    return round_up(n, 128), round_up(-(-k // run), 4)


def is_rotation_size(group: int, k: int) -> bool:
    return type(group) is int and group in {4**digits for digits in range(9)} and k % group == 0


def format_to_write(name: str, layer: str, k: int) -> Format:
    """How h3q stores a layer of k inputs in one of the ``WRITABLE`` formats."""
    if name == "fp8":
        return Format(name, full_precision=has_large_inputs(layer))
    if name == "nvfp4":
        return Format(name)
    return Format(name, rotation=next(group for group in (256, 64, 16, 4, 1) if k % group == 0))


def has_large_inputs(layer: str) -> bool:
    """Whether H3 feeds a layer values far past 448, where ComfyUI clips FP8 activations that have no input scale."""
    return layer.endswith((".out_proj", ".fc2"))


def parse_marker(marker: Any) -> Format:
    """Raises an error whose message lacks the layer's name."""
    stated = marker.get("format") if isinstance(marker, dict) else None
    name = next((name for name, comfy_name in COMFY_NAMES.items() if comfy_name == stated), None)
    if name is None:
        raise H3QError(f"its marker names the unknown format {str(stated)[:40]}")
    fields = (marker["params"] if isinstance(marker.get("params"), dict) else {}) | marker
    rotated = name in ("w4a4", "w4a8", "w6a8") or (name == "int8" and fields.get("convrot"))
    if fields.get("convrot") and not rotated:
        raise H3QError(f"its marker asks for a rotation, which {name} doesn't have")
    rotation = fields.get("convrot_groupsize", 256) if rotated else 1
    group = fields.get("group_size", 16) if name in ("w4a8", "w6a8") else 16
    if type(rotation) is not int or type(group) is not int or not (0 < rotation < 2**20 and 0 < group < 2**20):
        raise H3QError("its marker has an impossible group size")
    return Format(name, rotation, bool(fields.get("full_precision_matrix_mult")), group)
