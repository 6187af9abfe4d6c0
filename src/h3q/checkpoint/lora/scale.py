"""Finding the multiplier that an adapter was trained with, wherever its trainer put it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from h3q.checkpoint.io.container import parse_object
from h3q.checkpoint.lora.changes import ModuleReader
from h3q.checkpoint.lora.files import AdapterFile
from h3q.checkpoint.lora.keys import Module
from h3q.errors import H3QError

PEFT_CONFIG = "adapter_config.json"

_DIFFUSERS_CONFIG = "lora_adapter_metadata"
_ALPHA_KEYS = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")
_RANK_KEYS = ("lora_rank", "rank", "network_dim", "ss_network_dim")
_BAKED = re.compile(r"baked|folded", re.IGNORECASE)
_DOWN_ROLES = ("down", "lokr_w2_b", "lokr_w1_b", "hada_w1_b")
_MAX_PATTERNS = 2000
_MAX_PATTERN_LENGTH = 300


class Scale(NamedTuple):
    """What a module's change is multiplied by, and a phrase that completes "alpha from"."""

    value: float
    source: str


class ScaleFinder:
    """Looks in this order: the user's alpha, the module's tensors, PEFT's settings, the metadata, the rank."""

    def __init__(self, file: AdapterFile, modules: Sequence[Module], user_alpha: float | None) -> None:
        self._file = file
        self._modules = modules
        self._user_alpha = user_alpha
        self.peft, self._peft_source = self._peft_settings()
        self._is_baked = self._metadata_is_history()

    def find(self, reader: ModuleReader, rank: int | None, *, is_resized: bool = False) -> Scale:
        """Return a module's scale. ``rank`` is None for a LoKr of two whole matrices.

        The factors that ComfyUI's converters make to resize a tensor follow only their own alpha.
        """
        own_scale = reader.numbers("scale")
        own_alpha = reader.numbers("alpha")
        reader.numbers("lora_rank")  # the factors' shapes say the same
        if rank is None:
            return self._whole_lokr(reader.module)
        divisor = math.sqrt(rank) if self.peft.get("use_rslora") else rank
        if self._user_alpha is not None and not is_resized:
            return Scale(self._user_alpha / divisor, "the command")
        if own_scale is not None:
            return Scale(self._number(own_scale), "its tensors")
        if own_alpha is not None:
            return Scale(self._number(own_alpha) / divisor, "its tensors")
        if is_resized:
            return Scale(1.0, "the rank, where a tensor is resized")
        if self._is_baked:
            return Scale(1.0, "the rank, since its metadata shows that the scale is already in its factors")
        peft_alpha = self._peft_alpha(reader.module)
        if peft_alpha is not None:
            return Scale(peft_alpha / divisor, self._peft_source)
        return self._from_metadata(reader.module, rank, divisor)

    def _whole_lokr(self, module: Module) -> Scale:
        """LyCORIS ignores the alpha of such a LoKr, and PEFT doesn't."""
        peft_alpha = self._peft_alpha(module)
        if peft_alpha is None or "alpha" in module.tensors or not self.peft.get("r"):
            return Scale(1.0, "nowhere, since a LoKr of whole matrices takes none")
        rank = self._number(self._by_pattern("rank_pattern", module, self.peft["r"]))
        return Scale((self._user_alpha or peft_alpha) / max(rank, 1), self._peft_source)

    def _from_metadata(self, module: Module, rank: int, divisor: float) -> Scale:
        metadata = self._file.metadata
        stated = [metadata[key] for key in _ALPHA_KEYS if metadata.get(key, "") not in ("", "None")]
        if not stated:
            return Scale(1.0, "the rank, since the file has none")
        stated_ranks = {metadata.get(key) for key in _RANK_KEYS}
        if module.name.endswith("qkv_proj") and rank % 3 == 0 and str(rank // 3) in stated_ranks:
            divisor /= 3  # a converter joined the factors of q, k and v, which tripled their rank
        return Scale(self._number(stated[0]) / divisor, "its metadata")

    def _metadata_is_history(self) -> bool:
        """Return whether a converter or resizer multiplied the scale into the factors, yet copied the metadata."""
        metadata = self._file.metadata
        if any(metadata.get(key, "").lower() == "dynamic" for key in (*_ALPHA_KEYS, *_RANK_KEYS)):
            return True
        for key, value in metadata.items():
            if _BAKED.search(key) and re.search("scale|alpha", key) and value.lower() not in ("false", "no", "0", ""):
                return True
        if re.search(r"(alpha|scale)[^;]{0,20}(?<!not )(baked|folded)", metadata.get("conversion", "")):
            return True
        # kohya's trainers always write lora_down and an alpha. Their converter renames the first and folds the second.
        renamed = any(".lora_A." in module.keys.get("down", "") for module in self._modules)
        return renamed and "ss_network_module" in metadata and "ss_network_alpha" in metadata

    def _peft_settings(self) -> tuple[dict[str, Any], str]:
        """Return PEFT's settings, from the file beside the weights or from diffusers' copy in the metadata."""
        file = self._file
        if file.owns_folder or _DIFFUSERS_CONFIG not in file.metadata:
            config = file.side_file(PEFT_CONFIG)
            if config and (file.owns_folder or self._has_ranks_of(config)):
                return config, PEFT_CONFIG
        try:
            packed = parse_object(file.metadata.get(_DIFFUSERS_CONFIG, "{}"))
        except ValueError:
            if self._user_alpha is None:
                raise self._unreadable() from None
            packed = {}
        own_fields = {key: value for key, value in packed.items() if not key.startswith("text_encoder")}
        return {key.rpartition(".")[2]: value for key, value in own_fields.items()}, "its metadata"

    def _has_ranks_of(self, config: Mapping[str, Any]) -> bool:
        """Return whether a config in a folder that other adapters may share could be this one's."""
        if "r" not in config:
            return True
        patterns = config.get("rank_pattern")
        allowed = [config["r"], *(patterns.values() if isinstance(patterns, dict) else ())]
        downs = [module.tensors[role] for module in self._modules for role in _DOWN_ROLES if role in module.tensors]
        return all(down.shape and down.shape[0] in allowed for down in downs)

    def _peft_alpha(self, module: Module) -> float | None:
        alpha = self._by_pattern("alpha_pattern", module, self.peft.get("lora_alpha", self.peft.get("alpha")))
        return None if alpha is None else self._number(alpha)

    def _by_pattern(self, setting: str, module: Module, default: object) -> object:
        """Return the value of the first of PEFT's regular expressions that ends the module's name."""
        patterns = self.peft.get(setting) or {}
        if not isinstance(patterns, dict) or len(patterns) > _MAX_PATTERNS:
            raise self._unreadable()
        names = (module.name, module.written.removeprefix("base_model.model."))
        for pattern, value in patterns.items():
            if any(self._ends_with(name, pattern) for name in names):
                return value
        return default

    def _ends_with(self, name: str, pattern: str) -> bool:
        if re.fullmatch(r"[\w.]+", pattern):  # diffusers lists every module by name, too many to compile each time
            return f".{name}".endswith(f".{pattern}")
        # Repeated groups, or many repeats and groups, could take exponential time.
        repeats = len(re.findall(r"[*+{]", pattern))
        branches = len(re.findall(r"[(?]", pattern))
        if len(pattern) > _MAX_PATTERN_LENGTH or repeats > 3 or branches > 6 or re.search(r"\)[*+{]", pattern):
            raise self._unreadable()
        try:
            return re.search(rf"(^|\.)({pattern})$", name) is not None
        except (re.error, OverflowError):
            raise self._unreadable() from None

    def _number(self, stated: object) -> float:
        """Return a setting as a finite number that isn't negative."""
        if isinstance(stated, list) and len(stated) == 1:
            stated = stated[0]
        try:
            number = float(str(stated))
        except ValueError:
            raise self._unreadable() from None
        if not 0 <= number < math.inf:
            raise self._unreadable()
        return number

    def _unreadable(self) -> H3QError:
        return H3QError(f"{self._file.path} has no single, readable alpha. Give one, as --lora FILE:STRENGTH:ALPHA.")
