"""Building a diffusers or transformers model without its weights."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import init_empty_weights
from torch import nn

from h3q.checkpoint.io.container import Container, read_json
from h3q.checkpoint.kinds import identify
from h3q.errors import H3QError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever another library raises about a part's settings into one line."""
    try:
        yield
    except H3QError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise H3QError(f"{path} can't be used ({cause}). Get it again from the MiniMax-H3 repository.") from error


def folder_config(folder: Path | None) -> dict[str, Any]:
    return read_json(folder / "config.json") if folder and (folder / "config.json").exists() else {}


def require_kind(path: Path, container: Container, kind: str) -> None:
    if (found := identify(container.tensors)) != kind:
        raise H3QError(
            f"{path} holds {f'the {found}' if found else 'something else'}, not H3's {kind}. Check the path."
        )


def empty_model(path: Path, build: Callable[[], nn.Module]) -> Any:
    """Parameters have shapes but no storage."""
    # The audio VAE uses a deprecated form of weight norm, about which users can do nothing.
    with reading(path), init_empty_weights(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return build().eval().requires_grad_(False)
