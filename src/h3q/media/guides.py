"""Guides: an image, a clip or a sound that is pinned at a frame of the output."""

import math
from pathlib import Path

import numpy as np
from torch import Tensor

from h3q import spec
from h3q.errors import H3QError
from h3q.media import resize
from h3q.media.audio import read_audio
from h3q.media.condition import Condition, notice_distortion
from h3q.media.container import opened, video_tracks
from h3q.media.frames import is_animation
from h3q.media.image import is_still_image, load_image
from h3q.media.limits import MAX_SECONDS
from h3q.media.notices import Notices
from h3q.media.resize import Size
from h3q.media.video import Video, load_video
from h3q.option_types import GuideFile

MAX_GUIDES = 32


def load_guides(files: tuple[GuideFile, ...], canvas: Size, clip_frames: int) -> list[Condition]:
    """Read each guide, crop it to the canvas, and check that it fits in an output of ``clip_frames`` frames."""
    if len(files) > MAX_GUIDES:
        raise H3QError(f"there are {len(files)} guides, and the limit is {MAX_GUIDES}. Leave some out.")
    return [_load_guide(file, canvas, clip_frames) for file in files]


def _load_guide(file: GuideFile, canvas: Size, clip_frames: int) -> Condition:
    path = file.path
    if not -clip_frames <= file.frame < clip_frames:
        remedy = f"Give a frame from {-clip_frames} to {clip_frames - 1}"
        raise H3QError(f"the guide {path} is at frame {file.frame}, outside the clip's {clip_frames}. {remedy}.")
    start = file.frame % clip_frames

    frames = audio = None
    if is_still_image(path):
        image = load_image(path)
        notice_distortion(path, image.size, canvas, "cropped")
        frames = np.array(resize.cover(image, canvas))[None]
    elif is_video(path):
        frames, audio = _load_clip(path, canvas)
        if start + len(frames) > clip_frames:
            raise H3QError(
                f"the guide {path} has {len(frames)} frames, which don't fit from frame {start} of the clip's "
                f"{clip_frames}. Trim it, or pin it earlier."
            )
    else:
        audio = _load_sound(path, (clip_frames - start) / spec.FPS)

    clip_audio_latents = round(clip_frames * spec.AUDIO_LATENTS_PER_SECOND / spec.FPS)
    room = math.floor(clip_audio_latents - start * spec.AUDIO_LATENTS_PER_SECOND / spec.FPS)
    return Condition("guide", frames, audio, start_frame=start, most_audio_latents=room)


def is_video(path: Path) -> bool:
    """Return whether a file that is no still image has frames."""
    if is_animation(path):
        return True
    with opened(path) as container:
        return bool(video_tracks(container))


def _load_clip(path: Path, canvas: Size) -> Video:
    """Return a clip's first 17k+5 frames, cropped to the canvas, and their audio. Under 5 frames, it is one image."""
    width, height = canvas

    def covering_size(shown_width: float, shown_height: float) -> Size:
        notice_distortion(path, (shown_width, shown_height), canvas, "cropped")
        return resize.covering_size((shown_width, shown_height), canvas)

    frames, audio = load_video(path, covering_size, shortest_seconds=0)
    used = spec.round_frames_down(len(frames)) if len(frames) >= spec.LEAD_FRAMES else 1
    if used < len(frames):
        Notices(path).warn(f"is cut to its first {used} of {len(frames)} frames, since H3 encodes 17k+5")
    top = (frames.shape[1] - height) // 2
    left = (frames.shape[2] - width) // 2
    if audio is not None:
        audio = audio[:, : round(used / spec.FPS * spec.SAMPLE_RATE)]
    return Video(frames[:used, top : top + height, left : left + width].copy(), audio)


def _load_sound(path: Path, seconds_left: float) -> Tensor:
    audio = read_audio(path)
    if not audio.numel():
        raise H3QError(f"{path} has no sound that can be decoded. Give an image, a video or an audio file that plays.")
    most_seconds = min(seconds_left, MAX_SECONDS)
    if audio.shape[1] / spec.SAMPLE_RATE > most_seconds + 1 / spec.FPS:
        Notices(path).warn(f"is cut to its first {most_seconds:.2f} s")
    return audio[:, : round(MAX_SECONDS * spec.SAMPLE_RATE)]
