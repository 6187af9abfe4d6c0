"""How an option is declared, once, for both the Python API and the command line. Needs no PyTorch.

An option is a field of a frozen config (see ``config``). Its ``ValueType`` checks what a caller gives, and says how the
command line spells it.
"""

import inspect
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from h3q.errors import H3QError
from h3q.paths import user_path
from h3q.spec import CHUNK_FRAMES, FPS, LEAD_FRAMES, MAX_FRAMES

Value = TypeVar("Value")
Config = TypeVar("Config")
Function = TypeVar("Function", bound=Callable[..., Any])

_HUGE = 1e300  # beyond it a number counts as infinite


@dataclass(frozen=True)
class ValueType:
    """A kind of value that options take."""

    check: Callable[[str, Any], Any]  # takes the option's name and a caller's value; returns the value to store
    cli_type: Any  # the type that the command line parses
    from_cli: Callable[[Any], Any] = lambda value: value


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


def _bad_value(name: str, value: object, wanted: str) -> H3QError:
    return H3QError(f"{name.replace('_', ' ')} is {repr(value)[:80]}. Give {wanted}.")


def _as_list(value: Any) -> list[Any]:
    """Return the items of a collection, or a list of one if the value is single."""
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    try:
        return list(value)
    except TypeError:
        return [value]


def whole_number(least: int, most: int) -> ValueType:
    """Return the type of an integer within limits. NumPy's integers count."""

    def check(name: str, value: Any) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            number = None
        if number is None or isinstance(value, bool) or not least <= number <= most:
            raise _bad_value(name, value, f"a whole number from {least} to {most}")
        return number

    return ValueType(check, int)


def number(least: float = -math.inf, most: float = math.inf, wanted: str = "") -> ValueType:
    """Return the type of a finite number within limits. ``wanted`` replaces the usual remedy."""

    def check(name: str, value: Any) -> float:
        is_number = issubclass(type(value), Real) and not isinstance(value, bool)
        if not is_number or not max(least, -_HUGE) <= value <= min(most, _HUGE):
            raise _bad_value(name, value, wanted or f"a number from {least:g} to {most:g}")
        return float(value)

    return ValueType(check, float)


def or_zero(kind: ValueType, wanted: str) -> ValueType:
    """Return a type of number that may also be 0, which turns its option off."""

    def check(name: str, value: Any) -> Any:
        if isinstance(value, Real) and value == 0:
            return 0.0
        try:
            return kind.check(name, value)
        except H3QError:
            raise _bad_value(name, value, wanted) from None

    return ValueType(check, kind.cli_type)


def choice(*names: str) -> ValueType:
    """Return the type of one name out of a few."""

    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in names:
            raise _bad_value(name, value, f"one of {', '.join(names)}")
        return value

    return ValueType(check, str)


def repeated(item: ValueType) -> ValueType:
    """Return the type of a tuple of values. A caller may also give just one."""

    def check(name: str, value: Any) -> tuple[Any, ...]:
        return tuple(item.check(name, each) for each in _as_list(value))

    return ValueType(check, list[item.cli_type])  # type: ignore[name-defined]


def _check_flag(name: str, value: Any) -> bool:
    if isinstance(value, str):
        raise _bad_value(name, value, "True or False")
    return bool(value)


def _check_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise _bad_value(name, value, "a name, as text")
    return value


def _check_model(name: str, value: Any) -> str | Path:
    """Keep text as it is, since it may be a hub id."""
    path = user_path(value)
    if isinstance(value, str) and not value.startswith("~"):
        return value
    return path


def _check_sigmas(name: str, value: Any) -> tuple[float, ...]:
    try:
        sigmas = [float(sigma) for sigma in _as_list(value)]
    except (TypeError, ValueError, OverflowError):
        raise _bad_value(name, value, "a list of numbers") from None
    if not sigmas or sigmas[-1] != 0:
        sigmas.append(0.0)
    falls = all(high - low > 1e-5 for high, low in pairwise(sigmas))
    if len(sigmas) < 2 or not sigmas[0] <= 1 or not falls:
        raise H3QError("the sigmas must fall from at most 1 to 0, with none repeated. Give some such as 1,0.9,0.6,0.")
    return tuple(sigmas)


def _parse_sigmas(text: str) -> list[float]:
    try:
        return [float(sigma) for sigma in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise H3QError(f"--sigmas is '{text}'. Give numbers with commas between them, such as 1,0.9,0.6,0.") from None


class LoraFile(NamedTuple):
    """A LoRA as the user named it."""

    path: Path
    strength: float | None = None  # None if none was given, and then it runs at 1
    alpha: float | None = None

    @property
    def suffix(self) -> str:
        """What follows the file's name on the command line."""
        strength = 1.0 if self.strength is None else self.strength
        if self.alpha is not None:
            return f":{strength}:{self.alpha}"
        return "" if strength == 1 else f":{strength}"


def _check_loras(name: str, value: Any) -> tuple[LoraFile, ...]:
    items = _as_list(value)
    if len(items) > 1 and isinstance(items[1], Real):  # a single (path, strength)
        items = [items]
    loras = []
    for item in items:
        parts = _as_list(item)
        if not 1 <= len(parts) <= 3:
            raise _bad_value("a LoRA", item, "a path, (path, strength) or (path, strength, alpha)")
        path, strength, alpha = LoraFile(user_path(parts[0]), *parts[1:])
        finite = number(wanted="a finite number")
        if strength is not None:
            strength = finite.check(f"the strength of {path.name}", strength)
        if alpha is not None:
            alpha = finite.check(f"the alpha of {path.name}", alpha)
        loras.append(LoraFile(path, strength, alpha))
    return tuple(loras)


_NUMBER = r":([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_LORA = re.compile(rf"(.*?)(?:{_NUMBER}(?:{_NUMBER})?)?", re.DOTALL)


def parse_loras(texts: list[str] | None) -> list[LoraFile]:
    """Parse ``FILE[:STRENGTH[:ALPHA]]``. Only numbers at the end are split off, so a drive letter stays in its path."""
    loras = []
    for text in texts or ():
        match = _LORA.fullmatch(text)
        assert match is not None  # any text matches
        path, *numbers = match.groups()
        loras.append(LoraFile(user_path(path), *(float(number) for number in numbers if number)))
    return loras


class GuideFile(NamedTuple):
    """A guide as the user named it."""

    frame: int  # negative counts from the end
    path: Path


def _check_guides(name: str, value: Any) -> tuple[GuideFile, ...]:
    items = _as_list(value)
    if items and isinstance(items[0], Real):  # a single (frame, path)
        items = [items]
    return tuple(map(_check_guide, items))


def _check_guide(item: Any) -> GuideFile:
    """Take ``(frame, path)`` or ``FRAME:FILE``. Only the first colon divides, so a drive letter stays in its path."""
    parts = _as_list(item)
    match = re.fullmatch(r"([-+]?[0-9]{1,9}):(.+)", item, re.DOTALL) if isinstance(item, str) else None
    if match:
        parts = [int(match[1]), match[2]]
    if len(parts) != 2:
        raise _bad_value("a guide", item, "a frame and a file, such as 48:pose.png")
    frame = whole_number(-MAX_FRAMES, MAX_FRAMES).check("a guide's frame", parts[0])
    return GuideFile(frame, user_path(parts[1]))


_DECIMAL = r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+)"


def _check_intervals(name: str, value: Any) -> tuple[tuple[float, float], ...]:
    items = _as_list(value)
    if items and isinstance(items[0], Real):  # a single (from, to)
        items = [items]
    return tuple(_check_interval(name, item) for item in items)


def _check_interval(name: str, item: Any) -> tuple[float, float]:
    """Take ``(from, to)`` or ``FROM:TO``, in seconds. In the text, a side that is left out is the clip's end."""
    wanted = "the seconds to start and to stop at, such as 1.5:3"
    parts = _as_list(item)
    match = re.fullmatch(rf"{_DECIMAL}?:{_DECIMAL}?", item.strip()) if isinstance(item, str) else None
    if match:
        parts = [float(match[1] or 0), float(match[2] or MAX_FRAMES / FPS)]
    if len(parts) != 2:
        raise _bad_value(name, item, wanted)
    start, stop = (number(0, wanted=wanted).check(name, part) for part in parts)
    if start >= stop:
        raise _bad_value(name, item, wanted)
    return start, stop


def _check_window(name: str, value: Any) -> int:
    """Return frames. ``10s`` is seconds, and so is a number too small to be the frames of any window."""
    wanted = "a number of frames such as 277, or of seconds such as 10s"
    match = re.fullmatch(rf"{_DECIMAL}\s*(s?)", value.strip()) if isinstance(value, str) else None
    length = number(1e-3, 1e6, wanted).check(name, float(match[1]) if match else value)
    if (match and match[2]) or length < CHUNK_FRAMES + LEAD_FRAMES:
        length *= FPS
    return max(math.ceil(round(length, 6)), CHUNK_FRAMES + LEAD_FRAMES)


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
            for value in _as_list(getattr(config, name)):
                if isinstance(value, Path):
                    files.append(NamedFile(flag, value, value.name))
                elif isinstance(value, GuideFile):
                    files.append(NamedFile(flag, value.path, f"{value.frame}:{value.path.name}"))
                elif isinstance(value, LoraFile):
                    files.append(NamedFile(flag, value.path, value.path.name + value.suffix))
    return files


def name_or_number(names: tuple[str, ...], least: int, most: int) -> ValueType:
    """Return the type of a name or an integer, which may be written as text."""

    def check(name: str, value: Any) -> str | int:
        if isinstance(value, str) and value in names:
            return value
        if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value):
            value = int(value)
        try:
            size: int = whole_number(least, most).check(name, value)
        except H3QError:
            raise _bad_value(name, value, f"{', '.join(names)} or a whole number from {least} to {most}") from None
        return size

    return ValueType(check, str)


FLAG = ValueType(_check_flag, bool)
TEXT = ValueType(_check_text, str)
PATH = ValueType(lambda name, value: user_path(value), Path)
MODEL = ValueType(_check_model, str)
SIGMAS = ValueType(_check_sigmas, str, _parse_sigmas)
LORAS = ValueType(_check_loras, list[str], parse_loras)
GUIDES = ValueType(_check_guides, list[str])
INTERVALS = ValueType(_check_intervals, list[str])
WINDOW = ValueType(_check_window, str)
TORCH_OBJECT = ValueType(lambda name, value: value, str)  # a device or dtype, which is checked once PyTorch is loaded
