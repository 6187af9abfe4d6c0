"""How an option is declared, once, for both the Python API and the command line. Needs no PyTorch.

An option is a field of a frozen config (see ``config``). Its type (see ``option_types``) checks what a caller
gives.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from h3q.errors import H3QError
from h3q.option_types import GuideFile, LoraFile, ValueType, items_of

Value = TypeVar("Value")
Config = TypeVar("Config")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    """What a config's field means to users."""

    type: ValueType
    help: str
    flags: tuple[str, ...] = ()  # by default the field's name with dashes
    panel: str | None = None  # its group in --help; None if only the API has it
    metavar: str | None = None
    takes_none: bool = False  # None is a value of its own, rather than "not given"


def option(default: Value, type: ValueType, help: str, *flags: str, **details: Any) -> Value:
    """Declare a config's field as an option."""
    return field(default=default, metadata={"option": Option(type, help, flags, **details)})


def options_of(config: Any) -> dict[str, Option]:
    """Return the options of a config or its class, by name."""
    return {entry.name: entry.metadata["option"] for entry in fields(config)}


def updated(config: Config, given: Mapping[str, Any]) -> Config:
    """Return a copy of a config with the given values checked and set. Names that it lacks are passed over."""
    changes = {}
    for name, declared in options_of(config).items():
        if given.get(name) is not None:
            changes[name] = declared.type.check(name, given[name])
        elif name in given and declared.takes_none:
            changes[name] = None
    return replace(config, **changes)  # type: ignore[type-var]


def flag_of(name: str, declared: Option) -> str:
    """Return an option's long name on the command line."""
    return declared.flags[0] if declared.flags else f"--{name.replace('_', '-')}"


def option_names(*configs: Any) -> list[str]:
    """Return the names of all the options of some configs."""
    return [name for config in configs for name in options_of(config)]


def reject_unknown(caller: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Raise for the first name that is not an option, and suggest the nearest that is."""
    known = list(known)
    for name in given:
        if name not in known:
            nearest = get_close_matches(name, known, n=1)
            remedy = f"Did you mean {nearest[0]}?" if nearest else "Leave it out."
            raise H3QError(f"{caller} has no option {name}. {remedy}")


def documents_options(configs: Iterable[Any], only: Iterable[str] | None = None) -> Callable[[Function], Function]:
    """List some configs' options in the signature and docstring of a function that takes them as ``**options``.

    An option that several declare is described by the last.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        lines = ["", "", "Options:"]
        for name, entry in {entry.name: entry for config in configs for entry in fields(config)}.items():
            if only is not None and name not in only:
                continue
            lines.append(f"    {name}: {entry.metadata['option'].help}")
            if name not in signature.parameters:
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=entry.default))
        function.__doc__ = inspect.cleandoc(function.__doc__ or "") + "\n".join(lines)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return function

    return decorate


class NamedFile(NamedTuple):
    """A file that an option names."""

    flag: str
    path: Path
    argument: str  # as it would be typed in the file's own folder


def named_files(*configs: Any) -> list[NamedFile]:
    """Return every file that some configs name."""
    files = []
    for config in configs:
        for name, declared in options_of(config).items():
            flag = flag_of(name, declared)
            for value in items_of(getattr(config, name)):
                if isinstance(value, Path):
                    files.append(NamedFile(flag, value, value.name))
                elif isinstance(value, GuideFile):
                    files.append(NamedFile(flag, value.path, f"{value.frame}:{value.path.name}"))
                elif isinstance(value, LoraFile):
                    files.append(NamedFile(flag, value.path, value.path.name + value.suffix))
    return files
