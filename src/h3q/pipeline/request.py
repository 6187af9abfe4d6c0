"""What to generate, checked and snapped to H3's grid before anything is loaded."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from h3q.arithmetic import round_up
from h3q.errors import H3QError
from h3q.spec import (
    DEFAULT_FRAMES,
    FPS,
    GRID,
    MAX_FRAMES,
    MAX_SIDE,
    MAX_STEPS,
    MAX_TOKENS,
    TRAINED_FRAMES,
    latent_lengths,
)

log = logging.getLogger(__name__)

DEFAULT_STEPS, DEFAULT_SEED = 50, 42


@dataclass(frozen=True)
class Request:
    width: int
    height: int
    frames: int
    steps: int
    sigmas: tuple[float, ...] | None = None  # the video's noise levels, ending in 0
    prompt: str = ""
    seed: int = DEFAULT_SEED
    flow_shift: float = 12.0
    audio_shift: float = 3.0
    noise_scale: float = 1.0  # of the starting noise and of the sigmas

    @property
    def seconds(self) -> float:
        return self.frames / FPS

    @property
    def tokens(self) -> int:
        """Of the video and audio to generate."""
        video, audio = latent_lengths(self.frames)
        return video * (self.width // GRID) * (self.height // GRID) + 2 * audio


def checked_prompts(prompts: Sequence[str]) -> Sequence[str]:
    for prompt in prompts or [""]:
        if not isinstance(prompt, str) or not prompt.strip():
            raise H3QError("the prompt is empty. Describe the clip and its sound, with -p or --prompt-file.")
        if any(0xD800 <= ord(c) <= 0xDFFF for c in prompt):
            raise H3QError("the prompt holds bytes that are not text. Give it in UTF-8.")
    return prompts


def checked_seeds(seeds: Sequence[int]) -> Sequence[int]:
    for seed in seeds or [-1]:
        _check_whole("seed", seed, 0, 2**64 - 1)
    return seeds


def make_request(
    width: int,
    height: int,
    video_frames: int | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    flow_shift: float | None = None,
    sigmas: Sequence[float] | None = None,
) -> Request:
    if seconds is not None:
        if video_frames is not None:
            raise H3QError("the length is given both in frames and in seconds. Give only one.")
        if not 0 < seconds <= MAX_FRAMES / FPS:
            raise H3QError(f"the length is {seconds} s. Give more than 0 and at most {MAX_FRAMES // FPS}.")
        video_frames = max(1, math.ceil(round(seconds * FPS, 6)))
    if flow_shift is not None and not 0.1 <= flow_shift <= 100:
        raise H3QError(f"the flow shift is {flow_shift}. Give a number from 0.1 to 100.")
    levels = None if sigmas is None else _checked_sigmas(sigmas)
    if levels and steps not in (None, len(levels) - 1):
        raise H3QError(f"the sigmas make {len(levels) - 1} steps, not {steps}. Leave --steps out.")
    steps = len(levels) - 1 if levels else DEFAULT_STEPS if steps is None else steps
    asked = DEFAULT_FRAMES if video_frames is None else video_frames
    _check_whole("width", width, 1, MAX_SIDE)
    _check_whole("height", height, 1, MAX_SIDE)
    _check_whole("number of frames", asked, 1, MAX_FRAMES)
    _check_whole("number of steps", steps, 1, MAX_STEPS)

    request = Request(round_up(width, GRID), round_up(height, GRID), asked + (5 - asked) % 17, steps, levels)
    if request.tokens > MAX_TOKENS:
        raise H3QError(
            f"this clip is {request.tokens:,} tokens; the limit is {MAX_TOKENS:,}. Make it smaller or shorter."
        )
    if (request.width, request.height) != (width, height):
        log.warning("%dx%d rounds up to %dx%d, multiples of %d", width, height, request.width, request.height, GRID)
    if request.frames != asked:
        log.warning("%d frames round up to %d (%.2f s), the next 17k+5", asked, request.frames, request.seconds)
    if request.frames not in TRAINED_FRAMES:
        log.warning("%.2f s is outside the 4-15 s that H3 was trained on, so quality may suffer", request.seconds)
    return request


def smaller(request: Request) -> Iterator[Request]:
    """Ever smaller clips to suggest: shorter down to the trained length, then of lower resolution."""
    while request.frames > 107:
        yield (request := replace(request, frames=max(107, request.frames * 3 // 4 // 17 * 17 + 5)))
    for share in (0.85, 0.7, 0.6, 0.5, 0.4, 0.3):
        width, height = (max(GRID, round(side * share / GRID) * GRID) for side in (request.width, request.height))
        yield replace(request, width=width, height=height)


def _check_whole(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise H3QError(f"the {name} is {value}. Give a whole number from {least} to {most}.")


def _checked_sigmas(sigmas: Sequence[float]) -> tuple[float, ...]:
    levels = [float(level) for level in sigmas]
    levels += [0.0] * (levels[-1:] != [0.0])
    if len(levels) < 2 or not levels[0] <= 1 or not all(high - low > 1e-5 for high, low in pairwise(levels)):
        raise H3QError("the sigmas must fall from at most 1 to 0, with none repeated. Give some such as 1,0.9,0.6,0.")
    return tuple(levels)
