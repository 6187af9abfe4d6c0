"""Running any packed format on the INT8 tensor cores: the weight stays packed, and becomes rotated INT8 at each use."""

from dataclasses import asdict, dataclass

from h3q.formats.layout import Format, format_to_write

_INT8_PRODUCTS = ("int8", "w4a8", "w6a8")  # the formats whose products are INT8 anyway
_INTEGER_CODES = (*_INT8_PRODUCTS, "w4a4")  # those whose codes fit INT8 under one scale a row, and are used as they are


@dataclass(frozen=True)
class Int8AtUse(Format):
    """A stored format, marked to be multiplied in INT8. It stores and decodes as the plain ``Format`` does."""

    int8_rotation: int = 1  # the ConvRot group of the INT8 codes, and so of the layer's input

    @property
    def is_requantized(self) -> bool:
        """Whether the weight is rotated and rounded again, which adds error."""
        return self.name not in _INTEGER_CODES


def int8_at_use(fmt: Format, inputs: int) -> Format:
    """Return the format in which a packed layer runs under ``quantize="int8"``."""
    if fmt.name in _INT8_PRODUCTS and not fmt.full_precision:
        return fmt
    rotation = fmt.rotation if fmt.name in _INTEGER_CODES else format_to_write("int8", "", inputs).rotation
    return Int8AtUse(**asdict(fmt), int8_rotation=rotation)
