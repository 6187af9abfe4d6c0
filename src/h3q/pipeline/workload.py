"""The sizes of a request's prompt and conditions, which the planner needs before anything is encoded."""

from collections.abc import Sequence
from typing import NamedTuple

from h3q import spec
from h3q.arithmetic import ceil_div
from h3q.media.conditions import Condition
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
    image_tokens = video_tokens = labels = latent_tokens = seen_pixels = 0
    frames_at_once = pixels_at_once = longest_audio = 0
    for condition in conditions:
        if condition.audio is not None:
            samples = condition.audio.shape[1]
            labels += 1
            latent_tokens += 2 * ceil_div(samples, _SAMPLES_PER_LATENT)
            longest_audio = max(longest_audio, samples)
        if condition.frames is None:
            continue
        frames, height, width, _ = condition.frames.shape
        pixels = height * width
        if condition.is_image:
            blocks = latent_frames = chunk_frames = 1
            image_tokens += max(pixels, text_input.SMALLEST_IMAGE_PIXELS) // _PIXELS_PER_TOKEN
        else:
            blocks = len(text_input.block_times(condition.frames))
            latent_frames, _ = spec.latent_lengths(spec.encoded_frames(frames))
            chunk_frames = spec.CHUNK_FRAMES
            video_tokens += blocks * pixels // _PIXELS_PER_TOKEN
        labels += blocks
        seen_pixels += blocks * text_input.FRAMES_PER_BLOCK * pixels
        latent_tokens += latent_frames * pixels // _PIXELS_PER_TOKEN
        frames_at_once = max(frames_at_once, chunk_frames)
        pixels_at_once = max(pixels_at_once, chunk_frames * pixels)
    return ConditionSizes(
        vision_tokens=image_tokens + video_tokens + _LABEL_TOKENS * labels,
        patches=text_input.PATCHES_PER_TOKEN * max(image_tokens, video_tokens),
        processor_ram=_PROCESSOR_BYTES * seen_pixels,
        latent_tokens=latent_tokens,
        frames_at_once=frames_at_once,
        pixels_at_once=pixels_at_once,
        longest_audio=longest_audio,
    )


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
