"""Reading a video as a player would show it, at 24 fps."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from PIL import Image
from torch import Tensor

from h3q.errors import H3QError
from h3q.media.audio import decode_audio
from h3q.media.container import opened
from h3q.media.limits import check_length, check_shape
from h3q.media.resize import canvas_for
from h3q.spec import FPS, SAMPLE_RATE


class Video(NamedTuple):
    frames: np.ndarray  # [frames, height, width, 3] bytes, at the canvas of the video's shape
    audio: Tensor | None  # [2, samples]


def load_video(path: Path) -> Video:
    """Each frame is held for as long as its timestamps say, so a variable frame rate keeps its timing."""
    frames: list[Any] = []
    with opened(path) as container:
        if not container.streams.video:
            raise H3QError(f"{path} has no video. Give it as --ref-audio if it is sound.")
        stream, start, end, shown = container.streams.video[0], None, 0.0, None
        stream.thread_type, interval = "AUTO", 1 / float(stream.guessed_rate or FPS)

        def hold_until(seconds: float) -> None:
            check_length(path, seconds, finished=False)
            if shown is not None and (count := math.floor(seconds * FPS + 0.5 + 1e-6) - len(frames)) > 0:
                frames.extend([_upright(path, shown, float(stream.sample_aspect_ratio or 1))] * count)

        for frame in container.decode(stream):
            start = (frame.time or 0.0) if start is None else start
            hold_until(now := end if frame.time is None else frame.time - start)
            shown, end = frame, now + interval
        hold_until(end)
        has_sound = bool(container.streams.audio)
    check_length(path, len(frames) / FPS)
    sound = decode_audio(path, start or 0.0)[:, : round(len(frames) / FPS * SAMPLE_RATE)] if has_sound else None
    sound = sound if sound is not None and sound.numel() else None
    return Video(np.stack(frames), sound)


def _upright(path: Path, frame: av.VideoFrame, pixel_aspect: float) -> Any:
    check_shape(path, frame.width * pixel_aspect, frame.height)
    turns = round(frame.rotation / 90) % 4  # anticlockwise
    shown = (frame.width * pixel_aspect, frame.height)[:: -1 if turns % 2 else 1]
    picture = Image.fromarray(np.rot90(frame.to_ndarray(format="rgb24"), turns))
    return np.asarray(picture.resize(canvas_for(*shown), Image.Resampling.LANCZOS))
