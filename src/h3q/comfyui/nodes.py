"""The nodes' inputs and outputs."""

from pathlib import Path
from typing import Any

import h3q
from h3q.comfyui.choice import AS_TRAINED, AUTO
from h3q.config import DEFAULT_BUDGET
from h3q.errors import printable
from h3q.kernels.attention import KINDS

_NO_SOURCE = "none"
_TOOLTIPS = {
    "attention": (
        f"'{AUTO}' follows the workflow's own attention nodes, and is otherwise '{AS_TRAINED}': exact attention, or "
        "VSA for FastH3. The choices after 'exact' are approximate."
    ),
    "budget": "GiB for a group of heads or a chunk of rows; 0 for no limit. Lower saves memory and changes no bit.",
    "sol_tau": "For sol and sol-int8. Higher is sparser.",
    "quantize": "int8 multiplies NVFP4, FP8, W4A4 and GGUF layers in INT8, which adds a little error.",
    "source": "The BF16 checkpoint that it was made from, to compare every value with.",
}


class H3QModel:
    """The node that runs a model's blocks on h3q."""

    DESCRIPTION = "Runs a MiniMax-H3 model's blocks on h3q's kernels."
    CATEGORY = "h3q"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        budget = {"default": DEFAULT_BUDGET, "min": 0, "step": 0.05, "tooltip": _TOOLTIPS["budget"]}
        sol_tau = {"default": 1.0, "min": -10, "max": 10, "step": 0.05, "tooltip": _TOOLTIPS["sol_tau"]}
        return {
            "required": {
                "model": ("MODEL",),
                "attention": ([AUTO, AS_TRAINED, *KINDS], {"tooltip": _TOOLTIPS["attention"]}),
                "attn_chunk_budget": ("FLOAT", budget),
            },
            "optional": {
                "sol_tau": ("FLOAT", sol_tau),
                "quantize": (["none", "int8"], {"tooltip": _TOOLTIPS["quantize"]}),
            },
            "hidden": {"node_id": "UNIQUE_ID"},
        }

    def patch(
        self,
        model: Any,
        attention: str,
        attn_chunk_budget: float,
        sol_tau: float = 1.0,
        quantize: str = "none",
        node_id: str | None = None,
    ) -> dict[str, Any]:
        """Return the patched model, and the notes for the node's box."""
        from h3q.comfyui.patch import patch_model

        patched, notes = patch_model(
            model, attention, attn_chunk_budget, sol_tau, as_int8=quantize == "int8", node_id=node_id
        )
        return {"ui": {"text": notes.lines}, "result": (patched,)}


class H3QValidate:
    """The node that runs ``h3q validate``."""

    DESCRIPTION = "Checks a MiniMax-H3 checkpoint, and lists every faulty layer."
    CATEGORY = "h3q"
    FUNCTION = "validate"
    OUTPUT_NODE = True
    RETURN_TYPES = ("STRING", "BOOLEAN")
    RETURN_NAMES = ("findings", "passed")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        import folder_paths

        names = folder_paths.get_filename_list("diffusion_models")
        return {
            "required": {"checkpoint": (names,)},
            "optional": {"source": ([_NO_SOURCE, *names], {"tooltip": _TOOLTIPS["source"]})},
        }

    @classmethod
    def IS_CHANGED(cls, checkpoint: str, source: str = _NO_SOURCE) -> list[tuple[int, int]]:
        """Return the files' sizes and times, so that one which was downloaded again is checked again."""
        statuses = [_find_model(name).stat() for name in (checkpoint, source) if name != _NO_SOURCE]
        return [(status.st_size, status.st_mtime_ns) for status in statuses]

    def validate(self, checkpoint: str, source: str = _NO_SOURCE) -> dict[str, Any]:
        """Return the findings, for the node's box and as outputs."""
        source_path = None if source == _NO_SOURCE else _find_model(source)
        try:
            result = h3q.validate(_find_model(checkpoint), src=source_path, progress=False)
            findings = "\n".join(printable(line) for line in result.lines())
            passed = result.passed
        except h3q.H3QError as error:
            findings = str(error)
            passed = False
        return {"ui": {"text": [findings]}, "result": (findings, passed)}


def _find_model(name: str) -> Path:
    import folder_paths

    return Path(folder_paths.get_full_path_or_raise("diffusion_models", name))


NODE_CLASS_MAPPINGS = {"H3Q": H3QModel, "H3QValidate": H3QValidate}
NODE_DISPLAY_NAME_MAPPINGS = {"H3Q": "h3q", "H3QValidate": "h3q validate"}
