"""What the text encoder is shown: a label and the vision tokens of each condition, then the prompt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from h3q import spec
from h3q.arithmetic import ceil_div
from h3q.digests import short_digest
from h3q.libraries import LIBRARY_LOCK
from h3q.media.condition import Condition
from h3q.models.tokenizer import Tokenizer
from h3q.sampling.packing import TEXT_TAG, VIDEO_TAG

VISION_START = "<|vision_start|>"
VISION_END = "<|vision_end|>"
IMAGE_PAD = "<|image_pad|>"
VIDEO_PAD = "<|video_pad|>"
VISION_TOKENS = (VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD)

_MERGE = 2  # patches along the side of one token
PATCHES_PER_TOKEN = _MERGE**2
VIDEO_SAMPLE_FPS = 2  # the rate at which the vision tower sees a video
FRAMES_PER_BLOCK = 2  # of those, which share one set of tokens
SMALLEST_IMAGE_PIXELS = 2**16  # the processor enlarges an image to this area

IMAGE_MODALITY = 1  # text is 0
VIDEO_MODALITY = 2


class Patches(NamedTuple):
    """Images, or videos, as the vision tower takes them."""

    pixels: Tensor  # a row for each patch
    grids: Tensor  # the frames, rows and columns of patches of each image or video


@dataclass(frozen=True, eq=False)
class PromptTokens:
    """A prompt's token ids, and the rows that replace the embeddings of some of them."""

    ids: tuple[int, ...]
    embeddings: dict[int, Tensor] = field(default_factory=dict)  # [rows, width], by the position of the first

    @cached_property
    def digest(self) -> str:
        """A hash of all that the text encoder sees of the prompt."""
        embedded = (rows.numpy().tobytes() for rows in self.embeddings.values())
        return short_digest(repr((self.ids, list(self.embeddings))), *embedded)


@dataclass
class TextInput:
    """One sequence for the text encoder. The three lists have an entry for each token."""

    ids: list[int] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)  # the transformer's modality
    modality_ids: list[int] = field(default_factory=list)  # the text encoder's
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    vision: dict[int, Patches] = field(default_factory=dict)  # by modality id

    def append(self, ids: Sequence[int], tag: int = TEXT_TAG, modality_id: int = 0) -> None:
        """Add tokens of one kind."""
        self.ids += ids
        self.tags += [tag] * len(ids)
        self.modality_ids += [modality_id] * len(ids)

    def positions(self) -> Tensor:
        """Return each token's time, row and column as ``[3, tokens]``. Text counts up along all three."""
        frame_sizes = {
            modality_id: iter(grids[:, 1:].repeat_interleave(grids[:, 0], dim=0).tolist())
            for modality_id, (_, grids) in self.vision.items()
        }
        spans = []
        start = 0
        for modality_id, tokens in groupby(self.modality_ids):
            if modality_id:
                rows, columns = next(frame_sizes[modality_id])
                axes = (torch.arange(size, device="cpu") for size in (1, rows // _MERGE, columns // _MERGE))
                span = torch.cartesian_prod(*axes).T
            else:
                span = torch.arange(len(list(tokens)), device="cpu").expand(3, -1)
            spans.append(start + span)
            start += int(span.max()) + 1
        return torch.cat(spans, dim=1)


def make_processors() -> tuple[Any, Any]:
    """Return Qwen3-VL's image processor and video processor, with the released model's settings."""
    with LIBRARY_LOCK:
        from transformers import Qwen2VLImageProcessor, Qwen3VLVideoProcessor

    shared = {"patch_size": 16, "merge_size": _MERGE, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    image_sizes = {"shortest_edge": SMALLEST_IMAGE_PIXELS, "longest_edge": 2**24}  # areas, despite the names
    video_sizes = {"shortest_edge": 2**12, "longest_edge": 3 * 2**23}
    image_processor = Qwen2VLImageProcessor(size=image_sizes, **shared)
    return image_processor, Qwen3VLVideoProcessor(size=video_sizes, cap_pixels_per_frame=False, **shared)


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


def build_text_input(prompt: PromptTokens, conditions: Sequence[Condition], tokenizer: Tokenizer) -> TextInput:
    """Put a prompt after its conditions, labelled as in H3's training."""
    result = TextInput(vision=_vision_inputs(conditions))
    grids = {modality_id: iter(patches.grids) for modality_id, patches in result.vision.items()}
    counts: Counter[str] = Counter()

    def add_text(text: str) -> None:
        result.append(tokenizer.encode(text))

    def add_label(kind: str, *, in_brackets: bool = True) -> None:
        counts[kind] += 1
        label = f"{kind} {counts[kind]}"
        add_text(f"<{label}>: " if in_brackets else f"{label}: ")

    def add_vision(pad: str, modality_id: int, grid: Tensor) -> None:
        start_id, pad_id, end_id = map(tokenizer.id_of, (VISION_START, pad, VISION_END))
        _, rows, columns = grid.tolist()
        result.append([start_id], VIDEO_TAG)
        result.append([pad_id] * (rows * columns // PATCHES_PER_TOKEN), VIDEO_TAG, modality_id)
        result.append([end_id], VIDEO_TAG)

    for condition in conditions:
        if condition.audio is not None:
            add_label("Audio")
        if condition.is_image:
            add_label("Picture", in_brackets=not condition.is_for_image)
            add_vision(IMAGE_PAD, IMAGE_MODALITY, next(grids[IMAGE_MODALITY]))
        elif condition.frames is not None:
            add_label("Video")
            grid = next(grids[VIDEO_MODALITY])
            for seconds in block_times(condition.frames):
                add_text(f"<{seconds:.1f} seconds>")
                add_vision(VIDEO_PAD, VIDEO_MODALITY, grid)

    result.embeddings = {len(result.ids) + start: rows for start, rows in prompt.embeddings.items()}
    result.append(prompt.ids)
    return result


def _vision_inputs(conditions: Sequence[Condition]) -> dict[int, Patches]:
    visible = [condition.frames for condition in conditions if condition.frames is not None]
    if not visible:
        return {}
    images = [Image.fromarray(frames[0]) for frames in visible if len(frames) == 1]
    videos = [np.ascontiguousarray(sampled_frames(frames)) for frames in visible if len(frames) > 1]
    image_processor, video_processor = make_processors()
    inputs = {}
    if images:
        features = image_processor(images=images, return_tensors="pt")
        inputs[IMAGE_MODALITY] = Patches(features["pixel_values"], features["image_grid_thw"])
    if videos:
        features = video_processor(videos=videos, do_sample_frames=False, return_tensors="pt")
        inputs[VIDEO_MODALITY] = Patches(features["pixel_values_videos"], features["video_grid_thw"])
    return inputs
