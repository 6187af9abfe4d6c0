"""H3's dimensions, read from a checkpoint's tensors, and the tensors that those dimensions call for."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from h3q.checkpoint.io.stored import Stored
from h3q.errors import H3QError
from h3q.formats.layout import Shape

PATCH = (1, 2, 2)
PATCH_AREA = 4
MODALITIES = 3  # video, text, audio
MAX_BLOCKS = 1000
MAX_WIDTH = 65536
BLOCK_LINEAR = re.compile(r"blocks\.\d+\.(attn\.(qkv_proj|out_proj|to_gate_compress)|mlp\.fc[12])")
HEADS = ("final_layer.video_out", "final_layer.audio_out")
SETTINGS = ("norm_eps", "qk_norm_eps", "final_norm_eps", "sigma_shift_video", "sigma_shift_audio")


@dataclass(frozen=True)
class Architecture:
    """Fields are named as ComfyUI's detector names them. The defaults are the released base model."""

    num_layers: int = 50
    token_refiner_num_layers: int = 2
    hidden_size: int = 5376
    latents_dim: int = 24
    audio_latents_dim: int = 32
    attention_head_dim: int = 128
    num_attention_heads: int = 56
    ffn_hidden_size: int = 14336
    text_dim: int = 5120
    timestep_input_dim: int = 256  # 0 in a pruned model, like the next
    time_embed_hidden_size: int = 5376
    time_embed_dim: int = 2688
    adaln_curve_grid: int = 0  # rows of a pruned model's table
    rope_inv_freq_len: int = 16
    gate_compress: bool = False
    pdd_steps: int = 1
    norm_eps: float = 1e-5
    qk_norm_eps: float = 1e-5
    final_norm_eps: float = 1e-5
    sigma_shift_video: float = 12.0
    sigma_shift_audio: float = 3.0

    @property
    def pruned(self) -> bool:
        return self.adaln_curve_grid > 0

    @property
    def variant(self) -> str:
        if self.pruned and self.gate_compress and self.pdd_steps > 1:
            return "omniref"
        extras = ["gates"] * self.gate_compress + ["PDD heads"] * (self.pdd_steps > 1)
        return ("pruned" if self.pruned else "base") + (f" with {' and '.join(extras)}" if extras else "")

    def detected(self) -> dict[str, Any]:
        """What ComfyUI's detector returns for these dimensions."""
        fields = {name: value for name, value in asdict(self).items() if name not in SETTINGS}
        absent = ["timestep_input_dim", "time_embed_hidden_size"] if self.pruned else ["adaln_curve_grid"]
        absent += ["pdd_steps"] * (self.pdd_steps == 1)
        return {"image_model": "minimax_h3"} | {name: value for name, value in fields.items() if name not in absent}

    def _block_names(self) -> list[str]:
        refiner = [f"token_refiner.blocks.{i}" for i in range(self.token_refiner_num_layers)]
        return refiner + [f"blocks.{i}" for i in range(self.num_layers)]

    def linears(self) -> dict[str, Shape]:
        """Each linear layer's outputs and inputs."""
        hidden, inner = self.hidden_size, self.num_attention_heads * self.attention_head_dim
        video = self.latents_dim * PATCH_AREA
        shapes: dict[str, Shape] = {
            "video_patch_proj": (hidden, video),
            "audio_patch_proj": (hidden, self.audio_latents_dim),
            "condition_proj": (hidden, self.text_dim),
        }
        if not self.pruned:
            shapes["time_embedder.proj_in"] = (self.time_embed_hidden_size, self.timestep_input_dim)
            shapes["time_embedder.proj_out"] = (self.time_embed_dim, self.time_embed_hidden_size)
        for block in self._block_names():
            shapes[f"{block}.attn.qkv_proj"] = (3 * inner, hidden)
            shapes[f"{block}.attn.out_proj"] = (hidden, inner)
            shapes[f"{block}.mlp.fc1"] = (2 * self.ffn_hidden_size, hidden)
            shapes[f"{block}.mlp.fc2"] = (hidden, self.ffn_hidden_size)
            if block.startswith("blocks."):
                shapes[f"{block}.adaln_proj.linear"] = (MODALITIES * 6 * hidden, self.time_embed_dim)
                if self.gate_compress:
                    shapes[f"{block}.attn.to_gate_compress"] = (inner, hidden)
        shapes["final_layer.adaln_proj.linear"] = (2 * hidden, self.time_embed_dim)
        shapes["final_layer.video_out"] = (self.pdd_steps * video, hidden)
        shapes["final_layer.audio_out"] = (self.pdd_steps * self.audio_latents_dim, hidden)
        return shapes

    def other_tensors(self) -> dict[str, Shape]:
        """Everything but the linear layers' weights: biases, norms and tables."""
        shapes: dict[str, Shape] = {"rope.inv_freq": (self.rope_inv_freq_len,)}
        if self.pruned:
            shapes["adaln_t_table"] = (self.adaln_curve_grid, self.time_embed_dim)
        for name, shape in self.linears().items():
            if ".attn." not in name and ".mlp." not in name:
                shapes[f"{name}.bias"] = shape[:1]
        for block in self._block_names():
            shapes |= {f"{block}.norm{i}.weight": (self.hidden_size,) for i in (1, 2)}
            shapes |= {f"{block}.attn.{part}_norm.weight": (self.attention_head_dim,) for part in "qk"}
        shapes["token_refiner.final_norm.weight"] = shapes["final_layer.norm.weight"] = (self.hidden_size,)
        return shapes


def detect(tensors: Mapping[str, Stored], config: Mapping[str, Any]) -> Architecture:
    """The dimensions, from shapes that packing a weight leaves alone, and the settings of ``config.transformer``.

    Raises an error whose message lacks the file's name and the remedy.
    """

    def size(name: str, axis: int = 0, divisor: int = 1) -> int:
        if name not in tensors:
            raise H3QError(f"{name} is missing")
        shape = tensors[name].shape
        if len(shape) <= axis or not shape[axis] or shape[axis] % divisor or shape[axis] // divisor > MAX_WIDTH:
            raise H3QError(f"{name} has the impossible shape {list(shape)}")
        return shape[axis] // divisor

    def count(prefix: str) -> int:
        pattern = re.compile(rf"{prefix}\.(\d{{1,9}})\.", re.ASCII)
        blocks = 1 + max((int(found[1]) for name in tensors if (found := pattern.match(name))), default=-1)
        if blocks > MAX_BLOCKS:
            raise H3QError(f"it has {prefix}.{blocks - 1}, past the limit of {MAX_BLOCKS} blocks")
        return blocks

    head_dim, pruned = size("blocks.0.attn.q_norm.weight"), "adaln_t_table" in tensors
    latents_dim = size("video_patch_proj.weight", 1, PATCH_AREA)
    settings = {name: config[name] for name in SETTINGS if name in config}
    for name, value in settings.items():
        if type(value) not in (int, float) or not 0 < value < 1e6:
            raise H3QError(f"its config gives {name} as {str(value)[:40]}, which is not a positive number")
    found = Architecture(
        num_layers=count("blocks"),
        token_refiner_num_layers=count(r"token_refiner\.blocks"),
        hidden_size=size("video_patch_proj.weight"),
        latents_dim=latents_dim,
        audio_latents_dim=size("audio_patch_proj.weight", 1),
        attention_head_dim=head_dim,
        num_attention_heads=size("blocks.0.attn.qkv_proj.weight", 0, 3 * head_dim),
        ffn_hidden_size=size("blocks.0.mlp.fc1.weight", 0, 2),
        text_dim=config["text_dim"] if type(config.get("text_dim")) is int else size("condition_proj.weight", 1),
        timestep_input_dim=0 if pruned else 2 * size("time_embedder.proj_in.weight", 1, 2),
        time_embed_hidden_size=0 if pruned else size("time_embedder.proj_in.weight"),
        time_embed_dim=size("adaln_t_table", 1) if pruned else size("time_embedder.proj_out.weight"),
        adaln_curve_grid=size("adaln_t_table") if pruned else 0,
        rope_inv_freq_len=size("rope.inv_freq"),
        gate_compress=any(name.endswith(".attn.to_gate_compress.weight") for name in tensors),
        pdd_steps=size("final_layer.video_out.weight", 0, latents_dim * PATCH_AREA),
        **{name: float(value) for name, value in settings.items()},
    )
    if 6 * found.rope_inv_freq_len > head_dim:
        raise H3QError(f"rope.inv_freq has too many frequencies for heads of {head_dim}")
    if found.adaln_curve_grid == 1:
        raise H3QError("adaln_t_table has a single row")
    return found
