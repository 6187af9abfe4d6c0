"""Reading a shot list: a TOML file with a ``[[shot]]`` table for each shot, and defaults for them all at its top."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from h3q import config
from h3q.errors import H3QError, naming_errors
from h3q.option_types import GuideFile, LoraFile
from h3q.options import flag_of, options_of, reject_unknown
from h3q.paths import user_path
from h3q.prompt_files import read_prompt_file

MAX_SHOTS = 200
MAX_BYTES = 2**20

_CONFIGS = (config.ClipConfig, config.SamplingConfig, config.MediaConfig, config.EditConfig, *config.CHANGEABLE_CONFIGS)
_OPTIONS = {name: declared for each in _CONFIGS for name, declared in options_of(each).items()}
# A key is an option's name in the API or on the command line.
_NAMES = {name: name for name in _OPTIONS}
_NAMES |= {flag_of(name, declared)[2:].replace("-", "_"): name for name, declared in _OPTIONS.items()}

CONTINUES = "continues"


class ShotList(NamedTuple):
    """Options by their names in the API, beside ``prompt``, and ``CONTINUES`` for ``continue = true``."""

    defaults: dict[str, Any]
    shots: list[dict[str, Any]]
    files: list[Path]  # the list itself, and the prompt files that it names


def read_shot_list(path: Path) -> ShotList:
    """Read and check a shot list. Its paths are relative to its own folder."""
    table = _parse(path)
    if "shot" in table and "shots" in table:
        raise H3QError(f"{path} has both [[shot]] and [[shots]], so their order is lost. Use [[shot]] for all.")
    shots = table.pop("shot", None) or table.pop("shots", None)
    if not isinstance(shots, list) or not shots or not all(isinstance(shot, dict) for shot in shots):
        raise H3QError(f"{path} lists no shots. Start each with a line [[shot]], and give it a prompt.")
    if len(shots) > MAX_SHOTS:
        raise H3QError(f"{path} has {len(shots)} shots, and the limit is {MAX_SHOTS}. Split it.")

    files = [path]
    with naming_errors(str(path)):
        defaults = _options(table, path.parent, files)
    checked = []
    for number, shot in enumerate(shots, 1):
        with naming_errors(f"{path}, shot {number}"):
            checked.append(_options(shot, path.parent, files))
    return ShotList(defaults, checked, files)


def _parse(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise H3QError(f"{path} is over 1 MiB, the limit for a shot list. Give --shots a TOML file.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise H3QError(f"{path} is not UTF-8 text. Save the shot list as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        remedy = "Put text in straight quotes, and Windows paths in 'single' ones"
        raise H3QError(f"{path} is not valid TOML: {str(error)[:200]}. {remedy}.") from None


def _options(table: dict[str, Any], folder: Path, files: list[Path]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in table.items():
        name, value = _option(key.replace("-", "_"), value, folder, files)
        if name in options:
            raise H3QError(f"{name.replace('_', ' ')} is given twice. Give it once.")
        options[name] = value
    return options


def _option(key: str, value: Any, folder: Path, files: list[Path]) -> tuple[str, Any]:
    """Return one entry's name and its checked value. A prompt file is added to ``files``."""
    reject_unknown("a shot", [key], [*_NAMES, "prompt", "prompt_file"])
    if key == "prompt":
        if not isinstance(value, str):
            raise H3QError("the prompt is not text. Put it in quotes.")
        return "prompt", value.strip()
    if key == "prompt_file":
        files.append(_relative_to(folder, user_path(value)))
        return "prompt", read_prompt_file(files[-1])
    if key == "continue" and isinstance(value, bool):
        return CONTINUES, value
    if key == "continue" and value in ("true", "false"):
        raise H3QError(f"continue is the text '{value}', which would name a file. Write it without quotes.")
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict) for item in items):
        raise H3QError(f"{key.replace('_', '-')} holds a table. Write it as on the command line, in quotes.")

    name = _NAMES[key]
    kind = _OPTIONS[name].type
    if name == "loras" and all(isinstance(item, str) for item in items):
        value = kind.from_cli(items)
    if name == "sigmas" and isinstance(value, str):
        value = kind.from_cli(value)
    return name, _relative_to(folder, kind.check(name, value))


def _relative_to(folder: Path, value: Any) -> Any:
    """Return a value with each path in it taken from a folder."""
    if isinstance(value, GuideFile | LoraFile):
        return value._replace(path=_relative_to(folder, value.path))
    if isinstance(value, tuple):
        return tuple(_relative_to(folder, item) for item in value)
    if not isinstance(value, Path):
        return value
    if not str(value).isprintable() and not (folder / value).exists():  # TOML reads "clips\new" as a line break
        raise H3QError(f"the path {str(value)!r} holds an escape. Put Windows paths in 'single' quotes.")
    return folder / value
