"""What to generate, checked and snapped to H3's grid before anything is loaded."""

import logging
import math
from dataclasses import dataclass

from h3q.errors import H3QError

log = logging.getLogger(__name__)

DEFAULT_MODEL = "MiniMaxAI/MiniMax-H3"
DEFAULT_WIDTH, DEFAULT_HEIGHT, DEFAULT_FRAMES, DEFAULT_STEPS, DEFAULT_SEED = 1344, 768, 124, 50, 42
FPS = 24
GRID = 32
MAX_SIDE, MAX_FRAMES, MAX_STEPS, MAX_VIDEO_TOKENS = 8192, 7200, 1000, 1_000_000
_TRAINED_FRAMES = range(4 * FPS, 362 + 1)  # 4 s to 15 s, rounded up to the grid


@dataclass(frozen=True)
class Request:
    prompt: str
    width: int
    height: int
    frames: int
    steps: int
    seed: int

    @property
    def seconds(self) -> float:
        return self.frames / FPS


def make_request(
    prompt: str, width: int, height: int, video_frames: int | None, seconds: float | None, steps: int, seed: int
) -> Request:
    if not isinstance(prompt, str) or not prompt.strip():
        raise H3QError("the prompt is empty. Describe the clip and its sound.")
    if any(0xD800 <= ord(c) <= 0xDFFF for c in prompt):
        raise H3QError("the prompt holds bytes that are not text. Give it in UTF-8.")
    if seconds is not None:
        if video_frames is not None:
            raise H3QError("the length is given both in frames and in seconds. Give only one.")
        if not 0 < seconds <= MAX_FRAMES / FPS:
            raise H3QError(f"the length is {seconds} s. Give more than 0 and at most {MAX_FRAMES // FPS}.")
        video_frames = max(1, math.ceil(round(seconds * FPS, 6)))
    asked = DEFAULT_FRAMES if video_frames is None else video_frames
    for name, value, least, most in (
        ("width", width, 1, MAX_SIDE),
        ("height", height, 1, MAX_SIDE),
        ("number of frames", asked, 1, MAX_FRAMES),
        ("number of steps", steps, 1, MAX_STEPS),
        ("seed", seed, 0, 2**64 - 1),
    ):
        if not isinstance(value, int) or not least <= value <= most:
            raise H3QError(f"the {name} is {value}. Give a whole number from {least} to {most}.")

    request = Request(prompt, width + -width % GRID, height + -height % GRID, asked + (5 - asked) % 17, steps, seed)
    tokens = (request.frames // 17 * 5 + 2) * (request.width // GRID) * (request.height // GRID)
    if tokens > MAX_VIDEO_TOKENS:
        raise H3QError(
            f"this clip is {tokens:,} tokens; the limit is {MAX_VIDEO_TOKENS:,}. Make it smaller or shorter."
        )
    if (request.width, request.height) != (width, height):
        log.warning("%dx%d rounds up to %dx%d, multiples of %d", width, height, request.width, request.height, GRID)
    if request.frames != asked:
        log.warning("%d frames round up to %d (%.2f s), the next 17k+5", asked, request.frames, request.seconds)
    if request.frames not in _TRAINED_FRAMES:
        log.warning("%.2f s is outside the 4-15 s that H3 was trained on, so quality may suffer", request.seconds)
    return request
