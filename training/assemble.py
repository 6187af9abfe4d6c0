"""Joins the stages' weights into a model folder in diffusers' layout."""

import json
import shutil
from pathlib import Path

import diffusers
import torch
from safetensors.torch import save_file
from torch import nn

from training.flow import AUDIO_SHIFT, VIDEO_SHIFT
from training.models import make_processor, make_tokenizer
from training.stages import BUILDERS, STAGES, load_stage


def assemble(out: Path) -> Path:
    """Write ``out/model`` and return it. One transformer knows every task, so ``transformer_ref`` is its copy."""
    models = nn.ModuleDict({name: build() for name, build in BUILDERS.items()})
    for name in STAGES:
        load_stage(models, out, name)
    _round_for_storage(models)

    folder = out / "model"
    components = dict(models.items()) | {
        "tokenizer": make_tokenizer(),
        "processor": make_processor(),
        "scheduler": diffusers.MiniMaxH3Scheduler(shift=VIDEO_SHIFT),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=AUDIO_SHIFT),
    }
    for name, component in components.items():
        if name == "text_encoder":  # its own save_pretrained draws a progress bar
            component.config.save_pretrained(folder / name)
            save_file(component.state_dict(), folder / name / "model.safetensors", {"format": "pt"})
        else:
            component.save_pretrained(folder / name)
    shutil.copytree(folder / "transformer", folder / "transformer_ref", dirs_exist_ok=True)
    components["transformer_ref"] = components["transformer"]

    index = {"_class_name": "MiniMaxH3ModularPipeline", "_blocks_class_name": "MiniMaxH3Blocks"}
    for name, component in components.items():
        kind = [type(component).__module__.partition(".")[0], type(component).__name__]
        index[name] = [*kind, {"type_hint": kind, "pretrained_model_name_or_path": str(folder), "subfolder": name}]
    (folder / "modular_model_index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    return folder


def shipped_bytes(folder: Path) -> int:
    """Return the size of a model folder's weights, with the transformer counted once."""
    return sum(path.stat().st_size for name in BUILDERS for path in (folder / name).glob("*.safetensors"))


def _round_for_storage(models: nn.ModuleDict) -> None:
    """Round the VAEs to FP16 and the rest to BF16, apart from the layers that the released transformer has in FP32."""
    stays_fp32 = tuple(f"transformer.{module}." for module in models["transformer"]._keep_in_fp32_modules)
    for name, weight in models.named_parameters():
        if name.startswith(("vae.", "audio_vae.")):
            weight.data = weight.data.to(torch.float16)
        elif not name.startswith(stays_fp32):
            weight.data = weight.data.to(torch.bfloat16)
