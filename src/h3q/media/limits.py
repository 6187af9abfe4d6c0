"""The sizes and lengths of media that H3 takes."""

from pathlib import Path

from h3q.errors import H3QError

MAX_PIXELS = 150_000_000
MIN_SECONDS = 2.0
MAX_SECONDS = 15.0
SLACK_SECONDS = 0.15  # H3's own 15 s clips are 362 frames, and encoders pad audio


def check_shape(path: Path, width: float, height: float) -> None:
    if width * height > MAX_PIXELS:
        raise H3QError(
            f"{path} is {width:.0f}x{height:.0f}, over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink it."
        )
    if not height / 4 <= width <= 4 * height:
        raise H3QError(f"{path} is {width:.0f}x{height:.0f}, but H3 takes shapes from 1:4 to 4:1. Crop it.")


def check_length(path: Path, seconds: float, finished: bool = True) -> None:
    if seconds > MAX_SECONDS + SLACK_SECONDS:
        raise H3QError(f"{path} runs over {MAX_SECONDS:g} s, the longest reference that H3 takes. Trim it.")
    if finished and seconds < MIN_SECONDS - SLACK_SECONDS:
        raise H3QError(
            f"{path} runs {seconds:.1f} s, but H3 needs references of {MIN_SECONDS:g} s or more. Use a longer one."
        )
