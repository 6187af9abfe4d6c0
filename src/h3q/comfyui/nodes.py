"""The nodes' inputs and outputs."""

from pathlib import Path
from typing import Any

import h3q
from h3q.config import DEFAULT_BUDGET, ShortcutConfig
from h3q.errors import printable
from h3q.kernels.attention import KINDS

_AS_TRAINED, _NO_SOURCE = "as trained", "none"


class H3QModel:
    DESCRIPTION = "Runs a MiniMax-H3 model's blocks on h3q's kernels."
    CATEGORY, FUNCTION, RETURN_TYPES = "h3q", "patch", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        kinds = "'as trained' is exact attention, or VSA for FastH3. The others after 'exact' are approximate."
        budget = "GiB for a group of heads or a chunk of rows; 0 for no limit. Lower saves memory and changes no bit."
        tau = "For sol and sol-int8. Higher is sparser."
        return {
            "required": {
                "model": ("MODEL",),
                "attention": ([_AS_TRAINED, *KINDS], {"tooltip": kinds}),
                "attn_chunk_budget": ("FLOAT", {"default": DEFAULT_BUDGET, "min": 0, "step": 0.05, "tooltip": budget}),
            },
            "optional": {"sol_tau": ("FLOAT", {"default": 1.0, "min": -10, "max": 10, "step": 0.05, "tooltip": tau})},
        }

    def patch(self, model: Any, attention: str, attn_chunk_budget: float, sol_tau: float = 1.0) -> tuple[Any]:
        from h3q.comfyui.patch import patched

        kind, tau = None if attention == _AS_TRAINED else attention, sol_tau if attention.startswith("sol") else None
        return (patched(model, ShortcutConfig(kind, sol_tau=tau), attn_chunk_budget),)


class H3QValidate:
    DESCRIPTION = "Checks a MiniMax-H3 checkpoint, and lists every faulty layer."
    CATEGORY, FUNCTION, OUTPUT_NODE = "h3q", "validate", True
    RETURN_TYPES, RETURN_NAMES = ("STRING", "BOOLEAN"), ("findings", "passed")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        import folder_paths

        names = folder_paths.get_filename_list("diffusion_models")
        source = "The BF16 checkpoint that it was made from, to compare every value with."
        return {
            "required": {"checkpoint": (names,)},
            "optional": {"source": ([_NO_SOURCE, *names], {"tooltip": source})},
        }

    @classmethod
    def IS_CHANGED(cls, checkpoint: str, source: str = _NO_SOURCE) -> list[tuple[int, int]]:
        """A file that was downloaded again is checked again."""
        return [(path.stat().st_size, path.stat().st_mtime_ns) for path in _paths(checkpoint, source) if path]

    def validate(self, checkpoint: str, source: str = _NO_SOURCE) -> dict[str, Any]:
        path, source_path = _paths(checkpoint, source)
        try:
            result = h3q.validate(path, src=source_path, progress=False)
            findings, passed = "\n".join(map(printable, result.lines())), result.passed
        except h3q.H3QError as error:
            findings, passed = str(error), False
        return {"ui": {"text": [findings]}, "result": (findings, passed)}


def _paths(checkpoint: str, source: str) -> tuple[Path, Path | None]:
    import folder_paths

    def find(name: str) -> Path:
        return Path(folder_paths.get_full_path_or_raise("diffusion_models", name))

    return find(checkpoint), None if source == _NO_SOURCE else find(source)


NODE_CLASS_MAPPINGS = {"H3Q": H3QModel, "H3QValidate": H3QValidate}
NODE_DISPLAY_NAME_MAPPINGS = {"H3Q": "h3q", "H3QValidate": "h3q validate"}
