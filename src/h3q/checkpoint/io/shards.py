"""Finding the files of a checkpoint that is split into shards."""

import re
from pathlib import Path, PureWindowsPath

from h3q.checkpoint.io.json_file import read_json
from h3q.errors import H3QError, listing

SHARD_NAME = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})\.safetensors")
_SIDE_WEIGHTS = ("adaln_affine.safetensors",)  # beside a pruned diffusers model, for its LoRAs


def read_index(path: Path) -> dict[str, str]:
    """Return the shard that holds each tensor, as the name of a file in the index's folder."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards or not all(isinstance(shard, str) for shard in shards.values()):
        raise H3QError(f"{path} is not a shard index: it has no weight_map. Give the checkpoint's folder or file.")
    for shard in set(shards.values()):
        # Windows' rules catch both kinds of slash. Links are fine: a hub cache is made of them.
        name = PureWindowsPath(shard)
        if name.anchor or ".." in name.parts or "\0" in shard:
            raise H3QError(f"{path} names the shard {shard[:200]}, which is outside its folder. Don't use this index.")
    return shards


def weights_in(folder: Path) -> list[Path]:
    """Return a folder's checkpoint: its one index, its one file, or a whole set of shards that has no index."""
    found = sorted(folder.glob("*.safetensors.index*.json"))
    if not found:
        found = sorted(file for file in folder.glob("*.safetensors") if file.name not in _SIDE_WEIGHTS)
    if not found:
        found = sorted(folder.glob("*.gguf"))
    if not found:
        found = sorted(folder.glob("source/*.safetensors"))  # MiniMax's video_vae
    if len(found) == 1 or _is_whole_set(found):
        return found
    contents = listing([file.name for file in found]) if found else "no safetensors weights"
    raise H3QError(f"{folder} holds {contents}. Give one checkpoint file, or a folder with all its shards.")


def _is_whole_set(files: list[Path]) -> bool:
    matches = [match for file in files if (match := SHARD_NAME.fullmatch(file.name))]
    if not files or len(matches) != len(files):
        return False
    stem = matches[0][1]
    expected = {(stem, number + 1, len(files)) for number in range(len(files))}
    return {(match[1], int(match[2]), int(match[3])) for match in matches} == expected
