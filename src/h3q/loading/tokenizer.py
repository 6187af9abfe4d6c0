"""The tokenizer, with H3's seven special tokens."""

from pathlib import Path
from typing import Any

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
_BYTE_TOKENS = 256


def open_tokenizer(folder: Path, vocabulary: int) -> Any:
    """Open the tokenizer in a folder, for a text encoder with so many tokens."""
    import transformers

    with reading(folder):
        tokenizer = transformers.Qwen2Tokenizer.from_pretrained(folder, local_files_only=True)
        tokenizer.add_tokens(list(SPECIAL_TOKENS), special_tokens=True)
        if not _BYTE_TOKENS <= len(tokenizer) <= vocabulary:
            raise ValueError("its vocabulary is missing, or is not the text encoder's")
        expected_ids = list(range(FIRST_SPECIAL_ID, FIRST_SPECIAL_ID + len(SPECIAL_TOKENS)))
        if vocabulary > FIRST_SPECIAL_ID and tokenizer.convert_tokens_to_ids(list(SPECIAL_TOKENS)) != expected_ids:
            raise ValueError(f"it doesn't give H3's special tokens the ids from {FIRST_SPECIAL_ID}")
    return tokenizer
