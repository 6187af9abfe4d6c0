"""What the text encoder is shown: a label and the vision tokens of each condition, then the prompt."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from h3q import spec
from h3q.arithmetic import ceil_div
from h3q.media.condition import Condition
from h3q.sampling.packing import TEXT_TAG, VIDEO_TAG

VISION_START = "<|vision_start|>"
VISION_END = "<|vision_end|>"
IMAGE_PAD = "<|image_pad|>"
VIDEO_PAD = "<|video_pad|>"
VISION_TOKENS = (VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD)

PATCHES_PER_TOKEN = 4
VIDEO_SAMPLE_FPS = 2  # the rate at which the vision tower sees a video
FRAMES_PER_BLOCK = 2  # of those, which share one set of tokens
SMALLEST_IMAGE_PIXELS = 2**16  # the processor enlarges an image to this area

_MODALITY_IDS = {IMAGE_PAD: 1, VIDEO_PAD: 2}  # transformers' mm_token_type_ids; text is 0


@dataclass(frozen=True, eq=False)
class PromptTokens:
    """A prompt's token ids, and the rows that replace the embeddings of some of them."""

    ids: tuple[int, ...]
    embeddings: dict[int, Tensor] = field(default_factory=dict)  # [rows, width], by the position of the first

    @cached_property
    def digest(self) -> str:
        """A hash of all that the text encoder sees of the prompt."""
        digest = hashlib.sha256(repr((self.ids, list(self.embeddings))).encode())
        for rows in self.embeddings.values():
            digest.update(rows.numpy().tobytes())
        return digest.hexdigest()[:16]


@dataclass
class TextInput:
    """One sequence for the text encoder. The three lists have an entry for each token."""

    ids: list[int] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)  # the transformer's modality
    modality_ids: list[int] = field(default_factory=list)  # the text encoder's
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    vision: dict[str, Tensor] = field(default_factory=dict)  # pixels and grids, under transformers' names

    def append(self, ids: Sequence[int], tag: int = TEXT_TAG, modality_id: int = 0) -> None:
        """Add tokens of one kind."""
        self.ids += ids
        self.tags += [tag] * len(ids)
        self.modality_ids += [modality_id] * len(ids)


def make_processor(tokenizer: Any) -> Any:
    """Return Qwen3-VL's image and video processor, with the released model's settings."""
    import transformers

    shared = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image_sizes = {"shortest_edge": SMALLEST_IMAGE_PIXELS, "longest_edge": 2**24}  # areas, despite the names
    video_sizes = {"shortest_edge": 2**12, "longest_edge": 3 * 2**23}
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size=image_sizes, **shared),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(size=video_sizes, cap_pixels_per_frame=False, **shared),
    )


def sampled_frames(video: np.ndarray) -> np.ndarray:
    """Return the frames of a video that the vision tower sees."""
    return video[:: spec.FPS // VIDEO_SAMPLE_FPS]


def block_times(video: np.ndarray) -> list[float]:
    """Return the time, in seconds, in the middle of each block of a video's sampled frames."""
    count = len(sampled_frames(video))
    times = []
    for block in range(ceil_div(count, FRAMES_PER_BLOCK)):
        first = block * FRAMES_PER_BLOCK
        last = min(first + FRAMES_PER_BLOCK, count) - 1
        times.append((first + last) / 2 / VIDEO_SAMPLE_FPS)
    return times


def build_text_input(prompt: PromptTokens, conditions: Sequence[Condition], tokenizer: Any) -> TextInput:
    """Put a prompt after its conditions, labelled as in H3's training."""
    result = TextInput(vision=_vision_inputs(conditions, tokenizer))
    image_grids = iter(result.vision.get("image_grid_thw", ()))
    video_grids = iter(result.vision.get("video_grid_thw", ()))
    counts: Counter[str] = Counter()

    def add_text(text: str) -> None:
        result.append(tokenizer(text, add_special_tokens=False)["input_ids"])

    def add_label(kind: str) -> None:
        counts[kind] += 1
        add_text(f"<{kind} {counts[kind]}>: ")

    def add_vision(pad: str, grid: Tensor) -> None:
        start_id, pad_id, end_id = tokenizer.convert_tokens_to_ids([VISION_START, pad, VISION_END])
        _, rows, columns = grid.tolist()
        result.append([start_id], VIDEO_TAG)
        result.append([pad_id] * (rows * columns // PATCHES_PER_TOKEN), VIDEO_TAG, _MODALITY_IDS[pad])
        result.append([end_id], VIDEO_TAG)

    for condition in conditions:
        if condition.audio is not None:
            add_label("Audio")
        if condition.is_image:
            add_label("Picture")
            add_vision(IMAGE_PAD, next(image_grids))
        elif condition.frames is not None:
            add_label("Video")
            grid = next(video_grids)
            for seconds in block_times(condition.frames):
                add_text(f"<{seconds:.1f} seconds>")
                add_vision(VIDEO_PAD, grid)

    result.embeddings = {len(result.ids) + start: rows for start, rows in prompt.embeddings.items()}
    result.append(prompt.ids)
    return result


def _vision_inputs(conditions: Sequence[Condition], tokenizer: Any) -> dict[str, Tensor]:
    visible = [condition.frames for condition in conditions if condition.frames is not None]
    if not visible:
        return {}
    images = [Image.fromarray(frames[0]) for frames in visible if len(frames) == 1]
    videos = [np.ascontiguousarray(sampled_frames(frames)) for frames in visible if len(frames) > 1]
    processor = make_processor(tokenizer)
    inputs: dict[str, Tensor] = {}
    if images:
        features = processor.image_processor(images=images, return_tensors="pt")
        inputs |= {name: features[name] for name in ("pixel_values", "image_grid_thw")}
    if videos:
        features = processor.video_processor(videos=videos, do_sample_frames=False, return_tensors="pt")
        inputs |= {name: features[name] for name in ("pixel_values_videos", "video_grid_thw")}
    return inputs
