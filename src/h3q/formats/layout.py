"""How each quantized format is declared, and which tensors it stores. Needs no PyTorch."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from h3q.arithmetic import ceil_div, round_up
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
FP8_FORMATS = {"F8_E4M3": "fp8", "F8_E5M2": "fp8_e5m2"}  # by dtype
FP8_SCALE_BLOCK = 128  # the side of the squares that share a scale in SGLang's and transformers' FP8 checkpoints
FINE_SCALES = "h3q_fine_scales"  # a field of the markers that h3q makes up as it reads a file; never written

Shape = tuple[int, ...]

_ROTATION_SIZES = {4**digits for digits in range(9)}
_MAX_GROUP = 2**20
_ALWAYS_ROTATED = ("w4a4", "w4a8", "w6a8")
_GROUPED = ("w4a8", "w6a8")
_WEIGHTS_PER_BYTE = {"nvfp4": 2.0, "w4a4": 2.0, "w4a8": 2.0, "w6a8": 4 / 3}


class UnknownFormatError(H3QError):
    """A layer is in a format that h3q doesn't read. The message lacks the layer's name."""

    def __init__(self, message: str, format_name: str) -> None:
        super().__init__(message)
        self.format_name = format_name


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
    """How a layer's weight is quantized."""

    name: str  # a key of COMFY_NAMES, or a GGUF type such as Q4_K
    rotation: int = 1  # the ConvRot group; 1 is no rotation
    full_precision: bool = False  # dequantize the weight and leave activations alone
    group: int = 16  # columns that share a relative scale in W4A8 and W6A8
    fine_scales: bool = False  # FP8's or NVFP4's one scale may be one for each row, or FP8's one for each block

    @property
    def is_gguf(self) -> bool:
        """Whether this is one of GGUF's block types."""
        return self.name not in COMFY_NAMES

    def inputs(self, stored_columns: int) -> int:
        """Return how many inputs a stored weight of this width stands for, padding included."""
        return round(stored_columns * _WEIGHTS_PER_BYTE.get(self.name, 1))

    def slots(self, n: int, k: int) -> dict[str, Slot]:
        """Return the tensors under ``<layer>.`` for a weight of n outputs and k inputs."""
        if not is_rotation_size(self.rotation, k):
            raise H3QError(f"its rotation group {self.rotation} is not a power of 4 that divides its {k} inputs")
        if self.name in _ALWAYS_ROTATED and (k % 16 or k % self.group):
            raise H3QError(f"{self.name} in groups of {self.group} doesn't fit its {k} inputs")
        match self.name:
            case "int8":
                return {
                    "weight": Slot(("I8",), ((n, k),)),
                    "weight_scale": Slot(_SCALE_DTYPES, ((n, 1), (n,), *_ONE_SCALE.shapes)),
                    "input_scale": _INPUT_SCALE,
                }
            case "fp8" | "fp8_e5m2":
                blocks_down = ceil_div(n, FP8_SCALE_BLOCK)
                blocks_across = ceil_div(k, FP8_SCALE_BLOCK)
                return {
                    "weight": Slot(("F8_E4M3" if self.name == "fp8" else "F8_E5M2",), ((n, k),)),
                    "weight_scale": self._overall_scale((n, 1), (n, blocks_across), (blocks_down, blocks_across)),
                    "input_scale": _INPUT_SCALE,
                }
            case "nvfp4":
                return {
                    "weight": Slot(("U8",), ((round_up(n, 16), round_up(k, 16) // 2),)),
                    "weight_scale": Slot(("F8_E4M3", "U8"), (swizzled_shape(n, k, 16),)),
                    "weight_scale_2": self._overall_scale((n, 1)),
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
            case "w4a8":
                codebook = Slot(_SCALE_DTYPES, ((16,),), optional=True)
                return {
                    "weight": Slot(("I8",), ((n, k // 2),)),
                    **self._group_scales(n, k),
                    "weight_codebook": codebook,
                }
            case "w6a8":
                return {"weight": Slot(("I8",), ((n, 3 * k // 4),)), **self._group_scales(n, k)}
            case _:
                return {"weight": Slot((self.name,), ((n, k),))}

    def _overall_scale(self, *fine_shapes: Shape) -> Slot:
        return Slot(_SCALE_DTYPES, _ONE_SCALE.shapes + fine_shapes) if self.fine_scales else _ONE_SCALE

    def _group_scales(self, n: int, k: int) -> dict[str, Slot]:
        return {
            "weight_s_rel": Slot(("F8_E4M3", "U8", "F32"), ((n, k // self.group),)),
            "weight_s_channel": Slot(_SCALE_DTYPES, ((n,),)),
        }

    def written(self, n: int, k: int) -> dict[str, Slot]:
        """Return the slots that h3q's encoder fills."""
        return {name: slot for name, slot in self.slots(n, k).items() if not slot.optional or name == "weight_codebook"}

    def marker(self) -> bytes:
        """Return the marker as ComfyUI writes it, with every group size stated for stable-diffusion.cpp."""
        fields: dict[str, Any] = {"format": COMFY_NAMES[self.name]}
        if self.name == "int8" and self.rotation > 1:
            fields["convrot"] = True
        if self.name in _GROUPED:
            fields["group_size"] = self.group
        if self.name in _ALWAYS_ROTATED or self.rotation > 1:
            fields["convrot_groupsize"] = self.rotation
        if self.full_precision:
            fields["full_precision_matrix_mult"] = True
        if self.fine_scales:
            fields[FINE_SCALES] = True
        return json.dumps(fields).encode()


def swizzled_shape(n: int, k: int, group: int) -> Shape:
    """Return the shape of a scale for every ``group`` columns, padded to whole tiles of 128 by 4."""
    return round_up(n, 128), round_up(ceil_div(k, group), 4)


def is_rotation_size(group: int, k: int) -> bool:
    """Return whether ConvRot can rotate k inputs in groups of this size."""
    return type(group) is int and group in _ROTATION_SIZES and k % group == 0


def format_to_write(name: str, layer: str, k: int) -> Format:
    """Return how h3q stores a layer of k inputs in one of the ``WRITABLE`` formats."""
    if name == "fp8":
        return Format(name, full_precision=has_large_inputs(layer))
    if name == "nvfp4":
        return Format(name)
    return Format(name, rotation=next(group for group in (256, 64, 16, 4, 1) if k % group == 0))


def has_large_inputs(layer: str) -> bool:
    """Return whether H3 feeds a layer values far past 448, where ComfyUI clips FP8 inputs that have no scale."""
    return layer.endswith((".out_proj", ".fc2"))


def parse_marker(marker: Any) -> Format:
    """Return the format that a marker's fields declare. An error's message lacks the layer's name."""
    name = _declared_name(marker)
    params = marker.get("params")
    fields = params | marker if isinstance(params, dict) else marker
    if fields.get("convrot") and name != "int8" and name not in _ALWAYS_ROTATED:
        raise H3QError(f"its marker asks for a rotation, which {name} doesn't have")
    rotation = 1
    if name in _ALWAYS_ROTATED or fields.get("convrot"):
        rotation = fields.get("convrot_groupsize", 256)
    group = fields.get("group_size", 16) if name in _GROUPED else 16
    if not all(type(size) is int and 0 < size < _MAX_GROUP for size in (rotation, group)):
        raise H3QError("its marker has an impossible group size")
    return Format(name, rotation, bool(fields.get("full_precision_matrix_mult")), group, bool(fields.get(FINE_SCALES)))


def _declared_name(marker: Any) -> str:
    if not isinstance(marker, dict):
        raise H3QError("its marker is not a JSON object")
    if marker.get("quarot"):
        raise UnknownFormatError("its marker asks for a QuaRot rotation, which h3q doesn't have", "INT8-Fast QuaRot")
    if "format" not in marker and marker.keys() & {"convrot", "per_row"}:  # as INT8-Fast once wrote it
        return "int8"
    stated = marker.get("format")
    for name, comfy_name in COMFY_NAMES.items():
        if comfy_name == stated:
            return name
    problem = f"its marker names the unknown format {str(stated)[:40]}"
    if isinstance(stated, str):
        raise UnknownFormatError(problem, stated[:40])
    raise H3QError(problem)
