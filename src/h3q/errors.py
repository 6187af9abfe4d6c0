"""The error that users see, and how foreign text is made safe to show."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """One line without control characters, so that a file's names and metadata can't drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def listing(items: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    shown = separator.join(item if len(item) <= 300 else f"{item[:300]}..." for item in items[:most])
    return shown if len(items) <= most else f"{shown}{separator}and {len(items) - most} more"


def one_line(error: BaseException, most: int = 200) -> str:
    """Describe another library's exception in one short line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:most]


class H3QError(ValueError):
    """Bad input or a run that can't go on. The message is one line: the file, the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))
