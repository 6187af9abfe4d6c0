"""The tokenizer, with H3's seven special tokens, and the processor around it."""

from pathlib import Path
from typing import Any

import transformers

from h3q.errors import H3QError
from h3q.loading.empty_model import reading

# Only H3's tokenizer config declares these. With a stock Qwen tokenizer, dialogue markup would silently fall apart.
SPECIAL_TOKENS = (
    "<d>",
    "</d>",
    "<|cutoff|>",
    "<|lyrics_start|>",
    "<|lyrics_end|>",
    "<|caption_start|>",
    "<|caption_end|>",
)
FIRST_SPECIAL_ID = 151669
VISION_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
MAX_PROMPT_TOKENS = 32768


def open_tokenizer(folder: Path, vocabulary: int) -> Any:
    with reading(folder):
        tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder, local_files_only=True)
        tokenizer.add_tokens(list(SPECIAL_TOKENS), special_tokens=True)
        if not 256 <= len(tokenizer) <= vocabulary:
            raise ValueError("its vocabulary is missing, or is not the text encoder's")
        ids = tokenizer.convert_tokens_to_ids(list(SPECIAL_TOKENS))
        if vocabulary > FIRST_SPECIAL_ID and ids != list(range(FIRST_SPECIAL_ID, FIRST_SPECIAL_ID + len(ids))):
            raise ValueError(f"it doesn't give H3's special tokens the ids from {FIRST_SPECIAL_ID}")
    return tokenizer


def make_processor(tokenizer: Any) -> Any:
    """With the released model's settings."""
    shared = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size={"shortest_edge": 2**16, "longest_edge": 2**24}, **shared),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(
            size={"shortest_edge": 2**12, "longest_edge": 3 * 2**23}, cap_pixels_per_frame=False, **shared
        ),
    )


def count_tokens(tokenizer: Any, prompt: str) -> int:
    if found := [token for token in VISION_TOKENS if token in prompt]:
        raise H3QError(f"the prompt holds {found[0]}, which h3q inserts itself. Refer to pictures as <Picture 1>.")
    too_long = len(prompt) > 64 * MAX_PROMPT_TOKENS
    if too_long or (count := len(tokenizer(prompt, add_special_tokens=False)["input_ids"])) > MAX_PROMPT_TOKENS:
        raise H3QError(f"the prompt is over the limit of {MAX_PROMPT_TOKENS:,} tokens. Shorten it.")
    return count
