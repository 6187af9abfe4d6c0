"""The sizes of a request's prompt and conditions, which the planner needs before anything is encoded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from h3q import spec
from h3q.arithmetic import ceil_div
from h3q.media.condition import Condition
from h3q.models import text_input

_LABEL_TOKENS = 10  # around an image, an audio clip, or each block of a video
_SAMPLES_PER_LATENT = spec.SAMPLE_RATE // spec.AUDIO_LATENTS_PER_SECOND
_PIXELS_PER_TOKEN = spec.GRID**2
_PROCESSOR_BYTES = 3 * 4 * 3  # for each pixel that it is given: three colours, in FP32, in three copies


class ConditionSizes(NamedTuple):
    """What a request's conditions add. All are 0 for text alone."""

    vision_tokens: int  # in the text, with their labels
    patches: int  # the most that the vision tower sees at once
    processor_ram: int  # bytes, to prepare them for the vision tower
    latent_tokens: int
    frames_at_once: int  # the most that the video encoder sees: 17, or 1 for images
    pixels_at_once: int
    longest_audio: int  # samples


def condition_sizes(conditions: Sequence[Condition]) -> ConditionSizes:
    """Measure the conditions of a request."""
    latent_tokens = frames_at_once = pixels_at_once = longest_audio = 0
    for condition in conditions:
        if condition.audio is not None:
            samples = condition.audio.shape[1]
            length = ceil_div(samples, _SAMPLES_PER_LATENT)
            latent_tokens += 2 * min(length, condition.most_audio_latents or length)
            longest_audio = max(longest_audio, samples)
        if condition.frames is not None:
            pixels = math.prod(condition.frames.shape[1:3])
            latent_frames = chunk_frames = 1
            if not condition.is_image:
                latent_frames, _ = spec.latent_lengths(condition.encoded_frames)
                chunk_frames = spec.CHUNK_FRAMES
            latent_tokens += latent_frames * pixels // _PIXELS_PER_TOKEN
            frames_at_once = max(frames_at_once, chunk_frames)
            pixels_at_once = max(pixels_at_once, chunk_frames * pixels)
    seen = _sizes_in_text([condition for condition in conditions if condition.role != "guide"])
    return ConditionSizes(*seen, latent_tokens, frames_at_once, pixels_at_once, longest_audio)


def _sizes_in_text(conditions: Sequence[Condition]) -> tuple[int, int, int]:
    """Return the ``vision_tokens``, ``patches`` and ``processor_ram`` of conditions that the text encoder sees."""
    image_tokens = video_tokens = labels = seen_pixels = 0
    for condition in conditions:
        if condition.audio is not None:
            labels += 1
        if condition.frames is None:
            continue
        pixels = math.prod(condition.frames.shape[1:3])
        if condition.is_image:
            blocks = 1
            image_tokens += max(pixels, text_input.SMALLEST_IMAGE_PIXELS) // _PIXELS_PER_TOKEN
        else:
            blocks = len(text_input.block_times(condition.frames))
            video_tokens += blocks * pixels // _PIXELS_PER_TOKEN
        labels += blocks
        seen_pixels += blocks * text_input.FRAMES_PER_BLOCK * pixels
    vision_tokens = image_tokens + video_tokens + _LABEL_TOKENS * labels
    patches = text_input.PATCHES_PER_TOKEN * max(image_tokens, video_tokens)
    return vision_tokens, patches, _PROCESSOR_BYTES * seen_pixels


class Workload(NamedTuple):
    """All that a call's memory depends on, beside its models and its request."""

    prompt_tokens: int  # of the longest prompt
    prompts: int
    clips: int
    conditions: ConditionSizes

    @property
    def text_tokens(self) -> int:
        """The length of the text encoder's longest sequence."""
        return self.prompt_tokens + self.conditions.vision_tokens
