"""How each quantized format is declared, and which tensors it stores. Needs no PyTorch."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from h3q.errors import H3QError

MARKER = "comfy_quant"
FLOATS = ("BF16", "F16", "F32", "F64")
Shape = tuple[int, ...]


class Slot(NamedTuple):
    """What one tensor may be. The first dtype and shape are the ones h3q writes."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]
    optional: bool = False


@dataclass(frozen=True)
class Format:
    name: str
    rotation: int = 1  # the ConvRot group; 1 is no rotation
    full_precision: bool = False  # dequantize the weight and leave activations alone

    def slots(self, n: int, k: int) -> dict[str, Slot]:
        """The tensors under ``<layer>.`` for a weight of n outputs and k inputs."""
        if not is_rotation_size(self.rotation, k):
            raise H3QError(f"its rotation group {self.rotation} is not a power of 4 that divides its {k} inputs")
        return {"weight": Slot(("I8",), ((n, k),)), "weight_scale": Slot(("F32",), ((n, 1), (n,), (), (1,)))}

    def marker(self) -> bytes:
        fields: dict[str, Any] = {"format": "int8_tensorwise"}
        if self.rotation > 1:
            fields |= {"convrot": True, "convrot_groupsize": self.rotation}
        return json.dumps(fields).encode()


def is_rotation_size(group: int, k: int) -> bool:
    return type(group) is int and group in {4**digits for digits in range(9)} and k % group == 0


def format_to_write(name: str, k: int) -> Format:
    """The format h3q gives a layer of k inputs: rotated in groups of 256, or of the largest size that divides k."""
    return Format(name, next(group for group in (256, 64, 16, 4, 1) if k % group == 0))


def parse_marker(fields: Any) -> Format:
    if not isinstance(fields, dict) or fields.get("format") != "int8_tensorwise":
        raise H3QError("its marker names a format other than int8_tensorwise")
    rotation = fields.get("convrot_groupsize", 256) if fields.get("convrot") else 1
    return Format("int8", rotation, bool(fields.get("full_precision_matrix_mult")))
