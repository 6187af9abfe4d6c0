"""The kinds of value that options take: how each is checked, and how the command line spells it. Needs no PyTorch."""

import math
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from h3q.errors import H3QError
from h3q.paths import user_path
from h3q.spec import CHUNK_FRAMES, FPS, LEAD_FRAMES, MAX_FRAMES

_HUGE = 1e300  # beyond it a number counts as infinite


@dataclass(frozen=True)
class ValueType:
    """A kind of value that options take."""

    check: Callable[[str, Any], Any]  # takes the option's name and a caller's value; returns the value to store
    cli_type: Any  # the type that the command line parses
    from_cli: Callable[[Any], Any] = lambda value: value


def _bad_value(name: str, value: object, wanted: str) -> H3QError:
    return H3QError(f"{name.replace('_', ' ')} is {repr(value)[:80]}. Give {wanted}.")


def items_of(value: Any) -> list[Any]:
    """Return the items of a collection, or a list of one if the value is single."""
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    try:
        return list(value)
    except TypeError:
        return [value]


def _pairs_in(value: Any) -> list[Any]:
    """Return a list of pairs that each begin with a number, given several or just one."""
    items = items_of(value)
    return [items] if items and isinstance(items[0], Real) else items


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


def repeated(item: ValueType) -> ValueType:
    """Return the type of a tuple of values. A caller may also give just one."""

    def check(name: str, value: Any) -> tuple[Any, ...]:
        return tuple(item.check(name, each) for each in items_of(value))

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
        sigmas = [float(sigma) for sigma in items_of(value)]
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
    items = items_of(value)
    if len(items) > 1 and isinstance(items[1], Real):  # a single (path, strength)
        items = [items]
    loras = []
    for item in items:
        parts = items_of(item)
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
    return tuple(map(_check_guide, _pairs_in(value)))


def split_guide(item: Any) -> Any:
    """Return ``FRAME:FILE`` as a list of the two, and anything else as it is. A drive letter stays in its path."""
    match = re.fullmatch(r"([-+]?[0-9]{1,9}):(.+)", item, re.DOTALL) if isinstance(item, str) else None
    return [int(match[1]), match[2]] if match else item


def _check_guide(item: Any) -> GuideFile:
    """Take ``(frame, path)`` or ``FRAME:FILE``."""
    parts = items_of(split_guide(item))
    if len(parts) != 2:
        raise _bad_value("a guide", item, "a frame and a file, such as 48:pose.png")
    frame = whole_number(-MAX_FRAMES, MAX_FRAMES).check("a guide's frame", parts[0])
    return GuideFile(frame, user_path(parts[1]))


_DECIMAL = r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+)"


def _check_intervals(name: str, value: Any) -> tuple[tuple[float, float], ...]:
    return tuple(_check_interval(name, item) for item in _pairs_in(value))


def _check_interval(name: str, item: Any) -> tuple[float, float]:
    """Take ``(from, to)`` or ``FROM:TO``, in seconds. In the text, a side that is left out is the clip's end."""
    wanted = "the seconds to start and to stop at, such as 1.5:3"
    parts = items_of(item)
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
