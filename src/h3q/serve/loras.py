"""The LoRAs that requests may name: those in ``--lora-dir``, and no others."""

import os
from pathlib import Path
from typing import Any

from h3q.errors import H3QError
from h3q.option_types import LORAS, LoraFile, parse_loras
from h3q.options import reject_unknown
from h3q.serve.options import as_list, as_number
from h3q.serve.settings import MAX_LORAS

_SUFFIXES = (".safetensors", ".sft", ".gguf")


class LoraFolder:
    """Finds LoRAs by name. A name is only ever compared with the folder's listing, never opened."""

    def __init__(self, folder: Path | None, always: tuple[LoraFile, ...] = ()) -> None:
        """``always`` are the server's own LoRAs, which a request's are added to."""
        self._folder = folder
        self._always = always

    def listing(self) -> dict[str, Path]:
        """Return each file by its name: its path below the folder, without the suffix."""
        if self._folder is None:
            return {}
        paths = sorted(path for path in self._folder.rglob("*") if path.suffix in _SUFFIXES and path.is_file())
        return {path.relative_to(self._folder).with_suffix("").as_posix(): path for path in paths}

    def read_field(self, value: Any) -> list[dict[str, Any]]:
        """Return the name, scale and alpha of each LoRA in a request's field."""
        items = as_list("lora", value)
        if len(items) > MAX_LORAS:
            raise H3QError(f"the request has {len(items)} LoRAs, and the limit is {MAX_LORAS}. Leave some out.")
        loras = LORAS.check("lora", [_parse(item) for item in items])
        return [{"name": self._name(lora.path), "scale": lora.strength, "alpha": lora.alpha} for lora in loras]

    def files(self, named: list[dict[str, Any]]) -> list[LoraFile]:
        """Return all the LoRAs for a job, given what ``read_field`` returned."""
        listing = self.listing()
        for lora in named:
            if lora["name"] not in listing:
                raise _unknown(lora["name"])
        return [*self._always, *(LoraFile(listing[lora["name"]], lora["scale"], lora["alpha"]) for lora in named)]

    def _name(self, given: Path) -> str:
        if self._folder is None:
            raise H3QError("this server has no --lora-dir, so a request can't name a LoRA. Leave it out.")
        for name, path in self.listing().items():
            if given in (Path(name), Path(name + path.suffix), Path(os.path.normpath(path.absolute()))):
                return name
        raise _unknown(given.name)


def _unknown(name: str) -> H3QError:
    return H3QError(f"the server's --lora-dir has no LoRA named {name[:80]}. Give one that GET v1/models lists.")


def _parse(item: Any) -> Any:
    """Return a LoRA as the API takes it, from ``NAME[:STRENGTH[:ALPHA]]`` or vLLM-Omni's object."""
    if isinstance(item, str):
        if len(item) > 1024:
            raise _unknown(item)
        return parse_loras([item])[0]
    if not isinstance(item, dict):
        raise H3QError('a LoRA is not a name. Give "NAME:STRENGTH", or {"name": "NAME", "scale": 1}.')
    reject_unknown("a LoRA", item, ("name", "path", "scale", "alpha"))
    return item.get("path") or item.get("name"), as_number(item.get("scale")), as_number(item.get("alpha"))
