"""Every option of ``generate``, ``upscale``, ``image`` and ``decode``, for both the command line and the API.

A field of None leaves the choice to the checkpoint, a preset or the default that its help names.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from h3q import spec
from h3q.option_types import (
    FLAG,
    GUIDES,
    INTERVALS,
    LORAS,
    MODEL,
    PATH,
    SIGMAS,
    TEXT,
    TORCH_OBJECT,
    WINDOW,
    GuideFile,
    LoraFile,
    choice,
    name_or_number,
    number,
    or_zero,
    repeated,
    whole_number,
)
from h3q.options import option, option_names

if TYPE_CHECKING:
    import torch

DEFAULT_BUDGET = 2.0
DEFAULT_SEED = 42
DEFAULT_STRENGTH = 0.5
DEFAULT_SCALE = 2.0
DEFAULT_REFINING_SIGMA = 0.6  # faces change if the refining starts higher
DEFAULT_IMAGE_QUALITY = 95
RANDOM_SEED = -1
SAMPLER_NAMES = ("euler", "res_multistep", "lcm")

# The groups of --help, in order.
FIRST_RUN = "First run"
MEDIA = "Keyframes, guides and references"
EDITS = "Long clips, soundtracks and edits"
SAMPLING = "Sampling"
FILES = "Model files"
SHORTCUTS = "Shortcuts (faster, approximate)"
MEMORY = "Memory and device"
RUN = "Saving and resuming"
PANELS = (FIRST_RUN, MEDIA, EDITS, SAMPLING, FILES, SHORTCUTS, MEMORY, RUN)


@dataclass(frozen=True)
class Preset:
    """Defaults that go together. An explicit option overrides them, and so does a few-step model's own schedule."""

    sampler: str
    steps: int
    ref_size: str
    times: tuple[float, ...] = ()  # of the steps, before the shifts, if they aren't evenly timed


COMFYUI_DEFAULTS = Preset("res_multistep", 20, "match")
FLEX_PRESET = Preset("lcm", 6, "flex", times=(1.0, 0.75, 0.5, 0.25, 0.1, 0.04, 0.0))
PRESETS = {"default": COMFYUI_DEFAULTS, "reference": Preset("euler", 50, "original"), "flex": FLEX_PRESET}

_GIB_LIMIT = number(1e-9, wanted="a positive number of GiB")
_SHIFT = number(0.1, 100)
_SIDE = whole_number(1, spec.MAX_SIDE)
_SCALE = number(1, spec.MAX_UPSCALE)
_STRENGTH = number(0.01, 1)
_REFINING_DEFAULT = f"[default: {DEFAULT_REFINING_SIGMA}, or 0.909 with Regenerate's LoRA]"


@dataclass(frozen=True)
class ModelConfig:
    """Which weights to run, and how to read them."""

    model: str | Path | None = option(
        None,
        MODEL,
        "A model folder or a hub id, for the components that no other option supplies. [default: Comfy-Org's files]",
        panel=FILES,
    )
    diffusion_model: Path | None = option(None, PATH, "A transformer checkpoint.", panel=FILES)
    llm: Path | None = option(None, PATH, "The Qwen3-VL text encoder.", panel=FILES)
    llm_vision: Path | None = option(
        None, PATH, "A GGUF text encoder's mmproj file. [default: the one beside it]", panel=FILES
    )
    vae: Path | None = option(None, PATH, "The video VAE.", panel=FILES)
    audio_vae: Path | None = option(None, PATH, "The audio VAE.", panel=FILES)
    upscaler: Path | None = option(
        None, PATH, "The latent upscaler. [default: the one in --comfy-models, or a download]", panel=FILES
    )
    comfy_models: Path | None = option(
        None, PATH, "ComfyUI's models folder, in which to find H3's files.", panel=FIRST_RUN, metavar="DIR"
    )
    embd_dir: Path | None = option(
        None, PATH, "A folder of files for embedding:NAME in a prompt.", panel=FILES, metavar="DIR"
    )
    quantize: str | None = option(
        "int8",
        TEXT,
        "The format that the transformer runs in, or none for the file's own. [default: int8]",
        panel=FILES,
        takes_none=True,
    )
    qkv_order: str | None = option(
        None,
        choice("native", "official"),
        "The transformer's QKV rows: native (all q, all k, all v) or official (grouped by head). [default: detected]",
        panel=FILES,
    )
    allow_zeros: bool = option(False, FLAG, "Run weights that hold long runs of zeros.", panel=FILES)
    dtype: torch.dtype | None = option(None, TORCH_OBJECT, "BF16 or FP32, for activations. [default: BF16]")


@dataclass(frozen=True)
class MemoryConfig:
    """Where and within what limits to run. On one device, none of this changes a bit."""

    device: str | torch.device | None = option(
        None, TORCH_OBJECT, "Where to run, such as cuda:1 or cpu. [default: the GPU if there is one]", panel=MEMORY
    )
    max_vram: float | None = option(
        None, _GIB_LIMIT, "GPU memory to stay within. [default: what is free]", panel=MEMORY, metavar="GIB"
    )
    max_ram: float | None = option(
        None, _GIB_LIMIT, "Host memory to stay within. [default: what is free]", panel=MEMORY, metavar="GIB"
    )
    offload_to_cpu: bool = option(False, FLAG, "Stream every layer instead of keeping any on the GPU.", panel=MEMORY)
    attn_chunk_budget: float = option(
        DEFAULT_BUDGET,
        number(0, wanted="a finite number of GiB, or 0 for no chunks"),
        "The most memory for a group of heads or a chunk of rows; 0 for no limit. [default: 2]",
        panel=MEMORY,
        metavar="GIB",
    )
    fuse: bool = option(True, FLAG, "False runs a block's operations one by one, more slowly.")


@dataclass(frozen=True)
class PipelineConfig:
    """How a ``Pipeline`` behaves from call to call."""

    keep_loaded: bool = option(True, FLAG, "False frees each model after its stage, which leaves more memory.")
    parallel: bool = option(False, FLAG, "Share each clip among the ranks of torch.distributed's default group.")
    progress: bool = option(True, FLAG, "Show the plan, progress bars and each stage's time on standard error.")


@dataclass(frozen=True)
class AdapterConfig:
    """The LoRAs and the ControlNet that run beside the transformer."""

    loras: tuple[LoraFile, ...] = option(
        (), LORAS, "A LoRA. Repeatable.", "--lora", panel=FILES, metavar="FILE[:STRENGTH[:ALPHA]]"
    )
    unpruned: Path | None = option(
        None, PATH, "An unpruned file of the model, for a LoRA that adapts its AdaLN.", panel=FILES
    )
    control_net: Path | None = option(
        None, PATH, "A Fun ControlNet, which follows --control-video, or inpaints under --mask.", panel=FILES
    )


@dataclass(frozen=True)
class ShortcutConfig:
    """Approximations that save time."""

    attention: str | None = option(
        None, TEXT, "exact, int8, sol, sol-int8, vsa or vsa-int8. [default: exact, or as trained]", panel=SHORTCUTS
    )
    sparsity: float | None = option(
        None, number(0, 1), "The share of tiles that VSA skips. [default: as trained, or 0.9]", panel=SHORTCUTS
    )
    vsa_tile: int | None = option(
        None, whole_number(64, 256), "64, 128 or 256. [default: as trained, or 64]", panel=SHORTCUTS
    )
    sol_tau: float | None = option(
        None, number(-1e6, 1e6), "Sol-Attn's threshold; higher is sparser. [default: 1]", panel=SHORTCUTS
    )
    cache: float | None = option(
        None,
        number(0, wanted="a threshold such as 0.04, or 0 for no cache"),
        "Skip steps that change little, such as 0.04. [default: off]",
        panel=SHORTCUTS,
        metavar="THRESHOLD",
    )


@dataclass(frozen=True)
class ClipConfig:
    """The size and length of the clip, and its seeds."""

    width: int | None = option(
        None, _SIDE, "Rounded up to a multiple of 32. [default: 1344, or by the keyframe]", "--width", "-W",
        panel=FIRST_RUN,
    )  # fmt: skip
    height: int | None = option(
        None, _SIDE, "Rounded up to a multiple of 32. [default: 768, or by the keyframe]", "--height", "-H",
        panel=FIRST_RUN,
    )  # fmt: skip
    seconds: float | None = option(
        None,
        number(1e-9, spec.MAX_FRAMES / spec.FPS, "a length above 0 and at most 300 s"),
        "The length, rounded up to 17k+5 frames at 24 fps. Past 15 it is made in windows. [default: 5]",
        panel=FIRST_RUN,
    )
    video_frames: int | None = option(
        None, whole_number(1, spec.MAX_FRAMES), "The length in frames, instead of --seconds.", panel=SAMPLING
    )
    seed: tuple[int, ...] = option(
        (DEFAULT_SEED,),
        repeated(whole_number(RANDOM_SEED, 2**64 - 1)),
        f"-1 draws one. Repeatable. [default: {DEFAULT_SEED}]",
        "--seed",
        "-s",
        panel=FIRST_RUN,
    )


@dataclass(frozen=True)
class SamplingConfig:
    """How noise becomes a clip. A few-step model has its own sampler and schedule."""

    preset: str | None = option(
        None,
        choice(*PRESETS),
        "reference: MiniMax's own 50 Euler steps and --ref-size original. "
        "flex: the six steps and the media rules of Pika H3 Flex's LoRAs. default: neither.",
        panel=SAMPLING,
    )
    sampler: str | None = option(
        None,
        choice(*SAMPLER_NAMES),
        "euler, res_multistep or lcm. [default: res_multistep; euler with --sigmas, --cache or a few-step model]",
        panel=SAMPLING,
    )
    steps: int | None = option(
        None, whole_number(1, spec.MAX_STEPS), "Model evaluations. [default: 20, or as trained]", panel=SAMPLING
    )
    sigmas: tuple[float, ...] | None = option(
        None, SIGMAS, "The video's noise levels instead of --steps, such as 1,0.9,0.6,0.", panel=SAMPLING
    )
    flow_shift: float | None = option(None, _SHIFT, "The video schedule's shift. [default: 12]", panel=SAMPLING)
    audio_shift: float | None = option(None, _SHIFT, "The audio schedule's shift. [default: 3]", panel=SAMPLING)


@dataclass(frozen=True)
class MediaConfig:
    """The files that condition the clip."""

    init_img: Path | None = option(None, PATH, "An image for the first frame.", "--init-img", "-i", panel=MEDIA)
    end_img: Path | None = option(None, PATH, "An image for the last frame.", panel=MEDIA)
    guides: tuple[GuideFile, ...] = option(
        (),
        GUIDES,
        "An image, clip or sound to pin at a frame; negative counts from the end. Repeatable.",
        "--guide",
        panel=MEDIA,
        metavar="FRAME:FILE",
    )
    ref_images: tuple[Path, ...] = option(
        (), repeated(PATH), "A reference image. Repeatable.", "--ref-image", "-r", panel=MEDIA
    )
    ref_videos: tuple[Path, ...] = option(
        (), repeated(PATH), "A reference video, with its audio. Repeatable.", "--ref-video", panel=MEDIA
    )
    ref_audios: tuple[Path, ...] = option(
        (), repeated(PATH), "A reference audio clip. Repeatable.", "--ref-audio", panel=MEDIA
    )
    ref_size: str | int | None = option(
        None,
        name_or_number(("match", "max", "original", "flex"), spec.GRID, 4096),
        "Reference images are shrunk to the clip's area (match) or to a short edge of 2048 (max), "
        "or scaled to a short edge of 2048 (original), of 1024 or 2048 by the clip's size (flex), or N. "
        "[default: match]",
        panel=MEDIA,
        metavar="match|max|original|flex|N",
    )


@dataclass(frozen=True)
class EditConfig:
    """The existing video and sound that the clip continues or changes, and the windows of a long clip."""

    continue_from: Path | None = option(
        None,
        PATH,
        "A video or saved latents, which the output begins with. The length is the new part's, with the overlap.",
        "--continue",
        panel=EDITS,
        metavar="CLIP",
    )
    overlap: int | None = option(
        None,
        whole_number(1, spec.TRAINED_FRAMES[-1]),
        f"The frames that carry motion and sound into the next window. [default: {spec.DEFAULT_OVERLAP}]",
        panel=EDITS,
        metavar="FRAMES",
    )
    window: int | None = option(
        None,
        WINDOW,
        f"The most frames in one pass, or seconds such as 10s. [default: up to {spec.DEFAULT_WINDOW} past 15 s]",
        panel=EDITS,
        metavar="FRAMES",
    )
    soundtrack: Path | None = option(
        None, PATH, "Sound that the video follows, and that the clip gets.", panel=EDITS, metavar="FILE"
    )
    init_video: Path | None = option(
        None, PATH, "A video or saved latents to start from. It sets the size and length.", panel=EDITS, metavar="CLIP"
    )
    strength: float | None = option(
        None,
        _STRENGTH,
        f"How much of --init-video to change, as ComfyUI's denoise. [default: {DEFAULT_STRENGTH}, or 1 with a mask]",
        panel=EDITS,
    )
    mask: Path | None = option(
        None, PATH, "An image or video, white where --init-video is repainted.", panel=EDITS, metavar="FILE"
    )
    audio_mask: tuple[tuple[float, float], ...] = option(
        (), INTERVALS, "The seconds of --init-video's sound to repaint. Repeatable.", panel=EDITS, metavar="FROM:TO"
    )
    control_video: Path | None = option(
        None,
        PATH,
        "An edge, depth or pose video for --control-net. It gives the default size and length.",
        panel=EDITS,
        metavar="CLIP",
    )
    control_strength: float | None = option(
        None, number(0, 10), "How strongly --control-net acts; 0 turns it off. [default: 1]", panel=EDITS
    )
    upscale: float | None = option(
        None,
        or_zero(_SCALE, f"a number from 1 to {spec.MAX_UPSCALE}, or 0 for none"),
        "Enlarge the clip by 1 to 4 and refine it, as `h3q upscale` does; 0 doesn't.",
        panel=EDITS,
        metavar="N",
    )
    upscale_strength: float | None = option(
        None, _STRENGTH, f"The sigma at which --upscale's refining starts. {_REFINING_DEFAULT}", panel=EDITS
    )

    @property
    def has_mask(self) -> bool:
        return bool(self.mask or self.audio_mask)


@dataclass(frozen=True)
class RecordConfig:
    """Files that supply the prompt and other options."""

    shots: Path | None = option(
        None, PATH, "A TOML list of shots, which are made one by one and then joined.", panel=EDITS, metavar="FILE"
    )
    from_clip: Path | None = option(
        None, PATH, "A clip from h3q, whose prompt, seed and settings to use.", "--from", panel=RUN, metavar="CLIP"
    )


@dataclass(frozen=True)
class OutputConfig:
    """What happens to the files of a run."""

    dry_run: bool = option(
        False, FLAG, "Check the request, print each stage's memory and downloads, and stop.", panel=FIRST_RUN
    )
    crf: int | None = option(
        None, whole_number(0, 63), "The video's quality; lower is better. [default: 14, or 20 for .webm]", panel=RUN
    )
    preview: Path | None = option(
        None, PATH, "A small .gif or .webp animation of the estimate, replaced at each step.", panel=RUN
    )
    taesd: Path | None = option(
        None,
        PATH,
        "The tiny VAE. Previews are then full-size, and the clip is a draft whose latents are kept for `h3q decode`.",
        panel=RUN,
    )
    taesd_preview_only: bool = option(False, FLAG, "Use --taesd for previews, but not for the clip.", panel=RUN)
    resume: bool = option(False, FLAG, "Go on from the last step of an interrupted run.", panel=RUN)
    keep_latents: bool = option(False, FLAG, "Keep the latents beside the finished clip.", panel=RUN)
    force: bool = option(False, FLAG, "Replace the output if it exists.", panel=RUN)

    @property
    def is_draft(self) -> bool:
        """Whether the tiny VAE decodes the clip."""
        return bool(self.taesd) and not self.taesd_preview_only


@dataclass(frozen=True)
class UpscaleConfig:
    """The options that ``upscale`` has and ``generate`` lacks, or that mean something else to it."""

    scale: float | None = option(None, _SCALE, f"From 1 to 4. [default: {DEFAULT_SCALE:g}]", panel=FIRST_RUN)
    width: int | None = option(
        None, _SIDE, "The new width, instead of --scale. Rounded up to a multiple of 32.", "--width", "-W",
        panel=FIRST_RUN,
    )  # fmt: skip
    height: int | None = option(
        None, _SIDE, "The new height. A side that isn't given follows the clip's shape.", "--height", "-H",
        panel=FIRST_RUN,
    )  # fmt: skip
    strength: float | None = option(
        None, _STRENGTH, f"The sigma at which refining starts; lower changes less. {_REFINING_DEFAULT}", panel=FIRST_RUN
    )
    steps: int | None = option(
        None, whole_number(1, spec.MAX_STEPS), "Model evaluations. [default: 3, or as trained]", panel=SAMPLING
    )
    sampler: str | None = option(
        None, choice(*SAMPLER_NAMES), "euler, res_multistep or lcm. [default: euler]", panel=SAMPLING
    )


@dataclass(frozen=True)
class ImageConfig:
    """The options that ``image`` has and ``generate`` lacks, or that mean something else to it."""

    width: int | None = option(None, _SIDE, f"[default: {spec.IMAGE_SIDE}]", "--width", "-W", panel=FIRST_RUN)
    height: int | None = option(None, _SIDE, f"[default: {spec.IMAGE_SIDE}]", "--height", "-H", panel=FIRST_RUN)
    ref_images: tuple[Path, ...] = option(
        (), repeated(PATH), "A picture to edit or draw on, which the prompt calls Picture 1 and so on. Up to 16.",
        "--ref-image", "-r", panel=FIRST_RUN,
    )  # fmt: skip
    min_size: int = option(
        spec.IMAGE_SIDE,
        whole_number(spec.GRID, 2 * spec.IMAGE_SIDE),
        f"An image of less than NxN pixels is made at that area and then shrunk. [default: {spec.IMAGE_SIDE}]",
        panel=SAMPLING,
    )
    quality: int | None = option(
        None, whole_number(1, 100), f"Of a JPEG or WebP. [default: {DEFAULT_IMAGE_QUALITY}]", panel=RUN
    )
    vae: Path | None = option(None, PATH, "H3-Image's VAE.", panel=FILES)
    from_clip: Path | None = option(
        None, PATH, "An image from h3q, whose prompt, seed and settings to use.", "--from", panel=RUN, metavar="IMAGE"
    )


# ``Pipeline(...)`` takes the first two groups, and its ``generate`` and ``stream`` the last two.
FIXED_CONFIGS = (ModelConfig, MemoryConfig, PipelineConfig)
CHANGEABLE_CONFIGS = (AdapterConfig, ShortcutConfig)
CALL_CONFIGS = (ClipConfig, SamplingConfig, MediaConfig, EditConfig, RecordConfig, OutputConfig)
GENERATE_CONFIGS = (*FIXED_CONFIGS, *CHANGEABLE_CONFIGS, *CALL_CONFIGS)

DECODE_OPTIONS = (
    "model",
    "vae",
    "audio_vae",
    "comfy_models",
    "allow_zeros",
    "device",
    "max_vram",
    "max_ram",
    "offload_to_cpu",
    "crf",
    "taesd",
    "force",
    "progress",
)

_FOR_ANY_OUTPUT = (
    *option_names(MemoryConfig, PipelineConfig),
    *("model", "diffusion_model", "llm", "llm_vision", "vae", "comfy_models", "embd_dir", "quantize", "qkv_order"),
    *("allow_zeros", "dtype", "loras", "unpruned", "attention", "sol_tau", "seed", "dry_run", "force"),
)
UPSCALE_OPTIONS = (
    *option_names(UpscaleConfig),
    *_FOR_ANY_OUTPUT,
    *("upscaler", "audio_vae", "sparsity", "vsa_tile", "preset", "sigmas", "flow_shift", "overlap", "window"),
    *("init_img", "end_img", "ref_images", "ref_size", "crf", "preview", "taesd", "taesd_preview_only", "resume"),
    "keep_latents",
)
IMAGE_OPTIONS = tuple(dict.fromkeys((*option_names(ImageConfig), *_FOR_ANY_OUTPUT)))
