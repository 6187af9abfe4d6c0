"""Drawing a comparison: the first, worst and last frames of both clips, and the error over time."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from h3q.errors import printable
from h3q.quality.clips import Signal

# Sizes in pixels.
_CELL_WIDTH = 480
_LABEL_HEIGHT = 26
_LABEL_PADDING = 6
_CHART_HEIGHT = 150
_MARGIN = 12
_WIDTH = 3 * (_CELL_WIDTH + _MARGIN) + _MARGIN

_DIFFERENCE_GAIN = 4
_NAME_LENGTH = 40


class FramePair(NamedTuple):
    """The same frame of both clips, each ``[channels, height, width]``."""

    number: int
    a: Tensor
    b: Tensor


def draw_comparison(
    first: Signal, second: Signal, examples: Mapping[str, FramePair], psnrs: Sequence[float], snrs: Sequence[float]
) -> Image.Image:
    """Return an image with a row for each example frame, above a chart of each measure."""
    _, frame_height, frame_width = examples["first"].a.shape
    cell_height = max(1, min(_CELL_WIDTH, round(_CELL_WIDTH * frame_height / frame_width)))
    charts = {"video PSNR, dB": psnrs}
    if snrs:
        charts["audio SNR, dB"] = snrs
    height = len(examples) * (cell_height + _LABEL_HEIGHT) + len(charts) * (_CHART_HEIGHT + _LABEL_HEIGHT) + _MARGIN
    image = Image.new("RGB", (_WIDTH, height), "white")
    pen = ImageDraw.Draw(image)
    pen.font = ImageFont.load_default(15)

    offset = first.peak / 2 if first.is_latents else 0  # latents are centred on zero
    top = 0
    for which, pair in examples.items():
        cells = [
            (f"{which} frame ({pair.number}): {_short_name(first)}", pair.a + offset),
            (_short_name(second), pair.b + offset),
            (f"difference, times {_DIFFERENCE_GAIN}", _DIFFERENCE_GAIN * (pair.a - pair.b).abs()),
        ]
        for column, (label, values) in enumerate(cells):
            left = _MARGIN + column * (_CELL_WIDTH + _MARGIN)
            pen.text((left, top + _LABEL_PADDING), label, "black")
            cell = ImageOps.contain(_as_image(values, first.peak), (_CELL_WIDTH, cell_height))
            image.paste(cell, (left, top + _LABEL_HEIGHT))
        top += cell_height + _LABEL_HEIGHT
    for title, values_by_frame in charts.items():
        _draw_chart(pen, title, values_by_frame, top)
        top += _CHART_HEIGHT + _LABEL_HEIGHT
    return image


def _short_name(signal: Signal) -> str:
    return printable(signal.path.name)[-_NAME_LENGTH:]


def _as_image(frame: Tensor, peak: float) -> Image.Image:
    """Return a frame's first three channels as red, green and blue."""
    channels = [index % len(frame) for index in range(3)]
    pixels = (frame[channels] * (255 / peak)).clamp(0, 255).byte()
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def _draw_chart(pen: ImageDraw.ImageDraw, title: str, values: Sequence[float], label_top: int) -> None:
    """Draw a titled line chart of one value for each frame."""
    left = 4 * _MARGIN
    right = _WIDTH - _MARGIN
    top = label_top + _LABEL_HEIGHT
    bottom = top + _CHART_HEIGHT
    low = math.floor(min(values))
    high = math.floor(max(values)) + 1
    pen.text((left, label_top + _LABEL_PADDING), f"{title}, from frame 0 to {len(values) - 1}", "black")
    pen.rectangle((left, top, right, bottom), outline="grey")
    pen.text((left - 4, top), str(high), "black", anchor="rt")
    pen.text((left - 4, bottom), str(low), "black", anchor="rb")
    x_scale = (right - left) / max(1, len(values) - 1)
    y_scale = _CHART_HEIGHT / (high - low)
    points = [(left + frame * x_scale, bottom - (value - low) * y_scale) for frame, value in enumerate(values)]
    pen.line(points, "firebrick", 2)
