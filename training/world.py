"""The scenes that the miniature learns: one shape moves over a dark ground, and grows briefly as a tone swells."""

import math
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
from torch import Tensor

SIZE = 96  # of the square canvas, in pixels
FRAMES = 39
FPS = 24
SAMPLE_RATE = 32000
SAMPLES = FRAMES * SAMPLE_RATE // FPS

GROUND = 0.06
COLORS = {"red": (0.95, 0.1, 0.1), "green": (0.1, 0.9, 0.1), "blue": (0.1, 0.2, 0.95), "yellow": (0.95, 0.9, 0.1)}
SHAPES = ("ball", "square")
DIRECTIONS = {"left": (-1.0, 0.0), "right": (1.0, 0.0), "up": (0.0, -1.0), "down": (0.0, 1.0)}
PITCHES = {"low": 360.0, "high": 880.0}  # multiples of 40 Hz, so each audio latent starts at the same phase

AREAS = (0.06, 0.10)  # the shape's share of the canvas, at rest
TRAVELS = (24.0, 36.0)  # in pixels
MOMENTS = (8.0, 30.0)  # the frame at which the shape is largest
PULSE_FRAMES = 6.0  # on each side of that moment
GROWTH = 0.35  # of the shape's width
QUIET = 0.2  # the tone's amplitude at rest
LOUD = 0.6


@dataclass(frozen=True)
class Scenes:
    """A batch of scenes. The first four fields are indices into the tables above."""

    color: Tensor
    shape: Tensor
    direction: Tensor
    pitch: Tensor
    radius: Tensor  # half of the shape's width, at rest
    middle: Tensor  # [scenes, 2]: x and y, halfway through the clip
    travel: Tensor
    moment: Tensor

    def __len__(self) -> int:
        return len(self.color)

    def __getitem__(self, index: slice | Tensor) -> Self:
        return replace(self, **{field.name: getattr(self, field.name)[index] for field in fields(self)})

    @property
    def device(self) -> torch.device:
        return self.color.device

    def words(self, index: int) -> dict[str, str]:
        """Return the four words that describe one scene."""
        tables = {"color": COLORS, "shape": SHAPES, "direction": DIRECTIONS, "pitch": PITCHES}
        return {name: list(table)[int(getattr(self, name)[index])] for name, table in tables.items()}


def draw_scenes(count: int, device: torch.device | str = "cpu", shape: Tensor | None = None) -> Scenes:
    """Return random scenes, from PyTorch's global generator. ``shape`` fixes their shapes."""

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(count, device=device)

    color, direction, pitch = (torch.randint(len(t), (count,), device=device) for t in (COLORS, DIRECTIONS, PITCHES))
    if shape is None:
        shape = torch.randint(len(SHAPES), (count,), device=device)
    area = uniform(*AREAS) * SIZE**2
    radius = (area / torch.where(shape == SHAPES.index("ball"), math.pi, 4.0)).sqrt()
    travel = uniform(*TRAVELS)

    half_path = _look_up(DIRECTIONS, direction).abs() * travel[:, None] / 2
    margin = half_path + radius[:, None] * (1 + GROWTH) + 1
    middle = margin + (SIZE - 2 * margin) * torch.rand(count, 2, device=device)
    return Scenes(color, shape, direction, pitch, radius, middle, travel, uniform(*MOMENTS))


def draw_lookalikes(scenes: Scenes) -> Scenes:
    """Return scenes that have only their colors and shapes in common with these."""
    return replace(draw_scenes(len(scenes), scenes.device, scenes.shape), color=scenes.color)


def render_video(scenes: Scenes, frames: Tensor | None = None) -> Tensor:
    """Return ``[scenes, 3, frames, SIZE, SIZE]`` from 0 to 1. ``frames`` picks frame numbers, for all or for each."""
    if frames is None:
        frames = torch.arange(FRAMES, device=scenes.device)
    frames = frames.expand(len(scenes), -1)
    distance = (frames / (FRAMES - 1) - 0.5) * scenes.travel[:, None]
    center = scenes.middle[:, None] + distance[..., None] * _look_up(DIRECTIONS, scenes.direction)[:, None]
    radius = scenes.radius[:, None] * (1 + GROWTH * _pulse(scenes, frames))

    pixels = torch.arange(SIZE, device=scenes.device) + 0.5
    across = (pixels - center[..., :1]).abs()[:, :, None, :]
    down = (pixels - center[..., 1:]).abs()[:, :, :, None]
    is_ball = (scenes.shape == SHAPES.index("ball")).view(-1, 1, 1, 1)
    from_center = torch.where(is_ball, torch.hypot(across, down), torch.maximum(across, down))
    coverage = (radius[..., None, None] - from_center + 0.5).clamp(0, 1)
    color = _look_up(COLORS, scenes.color).view(-1, 3, 1, 1, 1)
    return GROUND + coverage[:, None] * (color - GROUND)


def loudness(scenes: Scenes, samples: Tensor) -> Tensor:
    """Return the tone's amplitude at sample numbers, ``[scenes, samples]``."""
    return QUIET + (LOUD - QUIET) * _pulse(scenes, samples * (FPS / SAMPLE_RATE))


def render_audio(scenes: Scenes, samples: Tensor | None = None, phase: Tensor | float = 0.0) -> Tensor:
    """Return ``[scenes, samples]``, which both stereo channels play. ``phase`` is in turns."""
    if samples is None:
        samples = torch.arange(SAMPLES, device=scenes.device)
    frequency = _look_up(PITCHES, scenes.pitch).long()[:, None]
    turns = frequency * samples % SAMPLE_RATE / SAMPLE_RATE
    return loudness(scenes, samples) * torch.sin(2 * math.pi * (turns + phase))


def write_prompt(
    color: str | None = None,
    shape: str | None = None,
    direction: str | None = None,
    pitch: str | None = None,
    mention_tone: bool = True,
) -> str:
    """Return a prompt such as "A red ball moves left. A low tone.", without the words that are None."""
    sentences = [["A", color, shape or "shape", "moves", direction]]
    if pitch or mention_tone:
        sentences.append(["A", pitch, "tone"])
    return " ".join(" ".join(filter(None, words)) + "." for words in sentences)


def _pulse(scenes: Scenes, frames: Tensor) -> Tensor:
    """Return a bump that is 1 at each scene's moment, and 0 from PULSE_FRAMES away."""
    offset = ((frames - scenes.moment[:, None]) / PULSE_FRAMES).clamp(-1, 1)
    return (1 + torch.cos(math.pi * offset)) / 2


def _look_up(table: dict, indices: Tensor) -> Tensor:
    return torch.tensor(list(table.values()), device=indices.device)[indices]
