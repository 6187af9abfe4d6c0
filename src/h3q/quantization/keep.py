"""The patterns of ``--keep``, which name the layers that stay dense."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from h3q.errors import H3QError

_ONLY_IN_REGULAR_EXPRESSIONS = set(r"\^$(|+")


def matching(layers: Iterable[str], patterns: str | Sequence[str]) -> set[str]:
    """Return the layers that the patterns name.

    A pattern is a glob over whole dot-separated parts, so ``blocks.1`` is not ``blocks.10``; or a regular expression,
    if it has a character that only those use.
    """
    layers = list(layers)
    if isinstance(patterns, str):
        patterns = [patterns]
    found: set[str] = set()
    for pattern in patterns:
        names = {name for name in layers if _matches(name, pattern)}
        if not names:
            raise H3QError(f"--keep {pattern} matches no block linear. Give a pattern such as blocks.0 or *.fc2.")
        found |= names
    return found


def _matches(layer: str, pattern: str) -> bool:
    if _ONLY_IN_REGULAR_EXPRESSIONS.isdisjoint(pattern):
        return fnmatchcase(f".{layer}.weight.", f"*.{pattern.strip('.')}.*")
    try:
        return bool(re.search(pattern, layer) or re.search(pattern, f"{layer}.weight"))
    except (re.error, OverflowError, RecursionError) as error:
        raise H3QError(f"--keep {pattern} is not a regular expression ({error}). Correct it.") from None
