"""A comparison's picture: the first, worst and last frames of both clips, and the error over time."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from h3q.errors import printable
from h3q.quality.clips import Signal

_CELL, _LABEL, _CHART, _MARGIN = 480, 26, 150, 12
_GAIN = 4  # of the difference


def draw(
    a: Signal, b: Signal, shown: Mapping[str, tuple[int, Tensor, Tensor]], psnrs: Sequence[float], snrs: Sequence[float]
) -> Image.Image:
    """Latents show their first three channels as colours."""
    _, height, width = shown["first"][1].shape
    cell = _CELL, max(1, min(_CELL, round(_CELL * height / width)))
    charts = {"video PSNR, dB": psnrs} | ({"audio SNR, dB": snrs} if snrs else {})
    size = 3 * (_CELL + _MARGIN) + _MARGIN, 3 * (cell[1] + _LABEL) + len(charts) * (_CHART + _LABEL) + _MARGIN
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    pen.font, top, black = ImageFont.load_default(15), 0, a.peak / 2 * (a.kind == "latents")
    for which in ("first", "worst", "last"):
        number, x, y = shown[which]
        cells = (
            (a.path.name, x + black),
            (b.path.name, y + black),
            (f"difference, times {_GAIN}", _GAIN * (x - y).abs()),
        )
        for column, (name, values) in enumerate(cells):
            left, label = _MARGIN + column * (_CELL + _MARGIN), f"{which} frame ({number}): " * (column == 0)
            pen.text((left, top + 6), label + printable(name)[-40:], "black")
            pixels = (values[[0, 1 % len(values), 2 % len(values)]] * (255 / a.peak)).clamp(0, 255).byte()
            picture.paste(
                ImageOps.contain(Image.fromarray(pixels.permute(1, 2, 0).numpy()), cell), (left, top + _LABEL)
            )
        top += cell[1] + _LABEL
    for title, levels in charts.items():
        _chart(pen, title, levels, (4 * _MARGIN, top + _LABEL, size[0] - _MARGIN, top + _LABEL + _CHART))
        top += _CHART + _LABEL
    return picture


def _chart(pen: ImageDraw.ImageDraw, title: str, values: Sequence[float], box: tuple[int, int, int, int]) -> None:
    (left, top, right, bottom), low, high = box, min(values) // 1, max(values) // 1 + 1
    pen.text((left, top - _LABEL + 6), f"{title}, from frame 0 to {len(values) - 1}", "black")
    pen.rectangle(box, outline="grey")
    pen.text((left - 4, top), f"{high:g}", "black", anchor="rt")
    pen.text((left - 4, bottom), f"{low:g}", "black", anchor="rb")
    step = (right - left) / max(1, len(values) - 1)
    points = [(left + i * step, bottom - (bottom - top) * (v - low) / (high - low)) for i, v in enumerate(values)]
    pen.line(points, "firebrick", 2)
