"""Which of ``generate``'s options a request may give, worked out from their declarations in ``config``.

An option that can hold a path is refused unless it is known here to be media or LoRAs, whose files the server finds
itself. So a new option can't become a way to read or write the server's files.
"""

import os
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from h3q import config
from h3q.errors import H3QError
from h3q.option_types import GuideFile, split_guide
from h3q.options import Option, options_of
from h3q.serve.body import parse_json

_OUTPUT_OPTIONS = ("crf", "keep_latents")  # the server makes the other choices about output files
_MEDIA_CONFIGS = (config.MediaConfig, config.EditConfig)  # every file that they name is read as media
_MEDIA_ELSEWHERE = ("from_clip",)
_ONE_FILE = Path | None
_FILES = tuple[Path, ...]
_GUIDES = tuple[GuideFile, ...]
_LONGEST_NUMBER = 100
_FLAG_WORDS = {"true": True, "1": True, "false": False, "0": False}


def may_hold_path(hint: Any) -> bool:
    """Return whether a value of a type could be or contain a path. A type that can't be looked into could."""
    if hint in (int, float, bool, str, type(None), ...):
        return False
    if isinstance(hint, type) and issubclass(hint, os.PathLike):
        return True
    parts = typing.get_args(hint)
    if not parts and isinstance(hint, type):
        parts = tuple(typing.get_type_hints(hint).values())
    return not parts or any(map(may_hold_path, parts))


def sort_options(*configs: Any) -> tuple[dict[str, Option], dict[str, Option], dict[str, Any]]:
    """Return some configs' plain options, their media options, and the type of each of the latter."""
    plain = {}
    media = {}
    shapes = {}
    for declaring in configs:
        hints = typing.get_type_hints(declaring)
        for name, declared in options_of(declaring).items():
            is_media = issubclass(declaring, _MEDIA_CONFIGS) or name in _MEDIA_ELSEWHERE
            is_the_servers = declaring is config.OutputConfig and name not in _OUTPUT_OPTIONS
            if is_media and hints[name] in (_ONE_FILE, _FILES, _GUIDES):
                media[name] = declared
                shapes[name] = hints[name]
            elif not (is_the_servers or may_hold_path(hints[name])):
                plain[name] = declared
    return plain, media, shapes


PLAIN, MEDIA, _SHAPES = sort_options(*config.CALL_CONFIGS, *config.CHANGEABLE_CONFIGS)


def takes_several(name: str) -> bool:
    """Return whether a media option is a list."""
    return bool(_SHAPES[name] != _ONE_FILE)


def structured(name: str, value: Any) -> Any:
    """Return a value, parsed if it is the JSON text of a list or object, which is how a form holds those."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return parse_json(name, value)
    return value


def as_list(name: str, value: Any) -> list[Any]:
    """Return the items of a field that may be absent, single, repeated, a list, or JSON text."""
    value = structured(name, value)
    if value is None:
        return []
    return [structured(name, item) for item in value] if isinstance(value, list) else [value]


def as_number(value: Any) -> Any:
    """Return a number for text that spells one, and any other value as it is, for its check to refuse."""
    if isinstance(value, str) and len(value) < _LONGEST_NUMBER:
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return value


def plain_value(name: str, value: Any) -> Any:
    """Return an option's checked value, given as JSON holds it or as text."""
    declared = PLAIN[name].type
    value = structured(name, value)
    if declared.cli_type is bool:
        value = _FLAG_WORDS.get(str(value).lower(), repr(value))
    elif declared.cli_type in (int, float):
        value = as_number(value)
    elif declared.cli_type in (list[int], list[float]):
        value = [as_number(item) for item in as_list(name, value)]
    elif isinstance(value, str):
        value = declared.from_cli(value if declared.cli_type is str else [value])
    return declared.check(name, value)


def media_value(name: str, value: Any) -> Any:
    """Return a media option's value in its one form: a source, a list of them, or a list of [frame, source]."""
    if _SHAPES[name] == _GUIDES:
        return _guides(name, structured(name, value))
    sources = as_list(name, value)
    if takes_several(name):
        return sources
    if len(sources) != 1:
        raise H3QError(f"{name} takes one file, but is given {len(sources)}. Give only one.")
    return sources[0]


def _guides(name: str, value: Any) -> list[list[Any]]:
    if isinstance(value, dict):
        return [[as_number(frame), source] for frame, sources in value.items() for source in as_list(name, sources)]
    guides = []
    for item in as_list(name, value):
        pair = split_guide(item)
        if not isinstance(pair, list) or len(pair) != 2:
            raise H3QError(f'a guide needs a frame and a file. Give [[48, "URI"]], or upload a file as {name}[48].')
        guides.append([as_number(pair[0]), pair[1]])
    return guides


def map_media(options: Mapping[str, Any], function: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Return options with each media file replaced by ``function(the option's name, the file)``."""
    mapped = dict(options)
    for name, value in options.items():
        shape = _SHAPES.get(name)
        if shape == _ONE_FILE:
            mapped[name] = function(name, value)
        elif shape == _FILES:
            mapped[name] = [function(name, file) for file in value]
        elif shape == _GUIDES:
            mapped[name] = [[frame, function(name, file)] for frame, file in value]
    return mapped
