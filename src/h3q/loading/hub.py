"""Finding ``--model``: a local folder as it is, or just the needed files of a hub repository."""

import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RepositoryNotFoundError

from h3q.checkpoint.io.container import read_index
from h3q.checkpoint.source import CONTRACT
from h3q.console import ConsoleReporter, size_text
from h3q.errors import H3QError
from h3q.paths import PathLike

DEFAULT_MODEL = "MiniMaxAI/MiniMax-H3"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_LANDMARKS = ("tokenizer/tokenizer_config.json", "vae/config.json", "audio_vae/config.json")
_SMALL = (".json", ".txt", ".jinja")


Parts = Mapping[str, Callable[[str], bool]]  # each needed subfolder, and a test of which of its tensors are needed


def model_folder(
    model: PathLike, parts: Parts, report: ConsoleReporter, *, fetch: bool = True
) -> tuple[Path, dict[str, int]]:
    """The folder and, without ``fetch``, the bytes of each part that are still on the hub."""
    absent: dict[str, int] = {}
    folder = Path(model).expanduser()
    if folder.is_file():
        raise H3QError(f"{model} is a file, but --model takes a diffusers-layout folder. Use --diffusion-model for it.")
    if not folder.is_dir():
        # "models/h3" with a local models folder is a mistyped path, not a repository to download.
        if not isinstance(model, str) or not _HUB_ID.fullmatch(model) or _is_local_parent(folder):
            raise H3QError(f"{model} does not exist. Give a diffusers-layout folder, or a hub id such as owner/name.")
        folder, absent = _fetch(model, parts, report, fetch) if parts else (folder, absent)
    for part in parts:
        if not absent.get(part) and not (folder / part).is_dir():
            raise H3QError(f"{folder} has no {part} folder. Copy it there from the MiniMax-H3 repository.")
    return folder, absent


def _is_local_parent(folder: Path) -> bool:
    return folder.parent.is_dir() and folder != Path(DEFAULT_MODEL)


def _fetch(repo: str, parts: Parts, report: ConsoleReporter, fetch: bool) -> tuple[Path, dict[str, int]]:
    try:
        info = HfApi().model_info(repo, files_metadata=True)
    except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
        if cached := _cached_folder(repo):
            report.say(f"the hub didn't answer, so {repo} is read from the cache")
            return cached, {}
        raise _failure(repo, error) from error
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}

    def download(name: str) -> Path:
        try:
            return Path(hf_hub_download(repo, name))
        except Exception as error:
            raise _failure(repo, error) from error

    files: dict[str, list[str]] = {}
    for part, wanted in parts.items():
        inside = [name for name in sizes if name.rpartition("/")[0] == part]
        if not inside:
            raise H3QError(f"{repo} has no {part} folder, so it is not MiniMax-H3 in diffusers' layout. Check the id.")
        weights = [name for name in inside if name.endswith(".safetensors")]
        for index in (name for name in inside if name.endswith(".safetensors.index.json")):
            shards = {f"{part}/{shard}" for tensor, shard in read_index(download(index)).items() if wanted(tensor)}
            weights = [name for name in weights if name in shards]
        files[part] = [name for name in inside if name.endswith(_SMALL)] + weights
        if part.startswith("transformer") and CONTRACT in sizes:
            files[part] += [CONTRACT, *(name for name in sizes if name.endswith("scheduler/scheduler_config.json"))]

    def missing_bytes(part: str) -> int:
        return sum(sizes[name] for name in files[part] if not try_to_load_from_cache(repo, name, revision=info.sha))

    missing = {part: missing_bytes(part) for part in parts}
    if not fetch:
        return _cached_folder(repo) or Path(repo), missing
    if total := sum(missing.values()):
        detail = ", ".join(f"{part} {size_text(size)}" for part, size in missing.items() if size)
        report.say(f"downloading {size_text(total)} from {repo}: {detail}")
        cache = Path(constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        if total > (free := shutil.disk_usage(cache).free):
            raise H3QError(f"{cache} has only {size_text(free)} free. Free some space, or set HF_HOME.")
    paths = [download(name) for names in files.values() for name in names]
    return paths[0].parents[1], {}


def _cached_folder(repo: str) -> Path | None:
    found = (try_to_load_from_cache(repo, name) for name in _LANDMARKS)
    return next((Path(path).parents[1] for path in found if isinstance(path, str)), None)


def _failure(repo: str, error: Exception) -> H3QError:
    if isinstance(error, RepositoryNotFoundError):
        return H3QError(
            f"{repo} is not a folder or a repository open to you. Check it, or log in with `hf auth login`."
        )
    cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return H3QError(f"{repo} couldn't be fetched ({cause}). Check the connection, or give --model a local folder.")
