"""Options as frozen, typed configs. Needs no PyTorch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelConfig:
    """Which weights to run."""

    model: str | Path | None = None
    diffusion_model: Path | None = None
    llm: Path | None = None
    llm_vision: Path | None = None  # a GGUF text encoder's mmproj file
    vae: Path | None = None
    audio_vae: Path | None = None
    comfy_models: Path | None = None
    qkv_order: str | None = None
    allow_zeros: bool = False
