"""``h3q generate``: check everything, then encode, denoise and decode, with one component on the device at a time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from h3q.checkpoint.source import PathLike, open_checkpoint
from h3q.errors import H3QError
from h3q.kernels.backend import backend_for, pick_device
from h3q.model.block import Execution
from h3q.model.budget import DEFAULT_BUDGET
from h3q.model.load import Loader
from h3q.outputs import check_output, whole_file
from h3q.pipeline import request as defaults
from h3q.pipeline import text, vae
from h3q.pipeline.hub import model_folder
from h3q.pipeline.mp4 import write_mp4
from h3q.pipeline.request import Request, make_request
from h3q.pipeline.sampler import Latents, denoise, encode_prompt, open_scheduler
from h3q.report import Report

_PARTS = ("tokenizer", "processor", "scheduler", "audio_scheduler", "vae", "audio_vae")


@dataclass(frozen=True)
class Clip:
    path: Path
    request: Request  # as it was generated, after rounding
    latents: Latents
    seconds: dict[str, float]  # each stage's time


def generate(
    prompt: str,
    output: PathLike,
    *,
    model: PathLike = defaults.DEFAULT_MODEL,
    diffusion_model: PathLike | None = None,
    width: int = defaults.DEFAULT_WIDTH,
    height: int = defaults.DEFAULT_HEIGHT,
    video_frames: int | None = None,
    seconds: float | None = None,
    steps: int = defaults.DEFAULT_STEPS,
    seed: int = defaults.DEFAULT_SEED,
    quantize: str | None = "int8",
    qkv_order: str | None = None,
    attn_chunk_budget: float = DEFAULT_BUDGET,
    fuse: bool = True,
    attention: str = "exact",
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.bfloat16,
    force: bool = False,
    progress: bool = True,
) -> Clip:
    """Generate a clip with sound and write it to ``output``.

    Args:
        model: a diffusers-layout folder or a hub id. Only the needed files are fetched, and none for a folder.
        diffusion_model: a transformer to use in place of the one in ``model``.
        width, height: rounded up to multiples of 32.
        video_frames, seconds: the length, rounded up to 17k+5 frames at 24 fps; 124 frames if neither is given.
        steps: the number of model evaluations.
        quantize: the format that a float transformer gets as it loads; None or ``"none"`` leaves it alone.
        force: replace ``output`` if it exists.
        progress: show progress, the kernel path and each stage's time on standard error.

    The rest are as in ``load_transformer``.
    """
    output, report = Path(output).expanduser(), Report(progress)
    execution = Execution(attn_chunk_budget, fuse, attention)
    request = make_request(prompt, width, height, video_frames, seconds, steps, seed)
    if output.suffix.lower() != ".mp4":
        raise H3QError(f"{output} doesn't end in .mp4, the only format that h3q writes. Change its name.")
    check_output(output, force=force)
    device, quantize = pick_device(device), None if quantize == "none" else quantize
    if backend_for(device).triton:  # the slow path announces itself
        report.say(f"kernels: {backend_for(device).description}")

    def plan(path: PathLike) -> Loader:
        return Loader.plan(open_checkpoint(path, qkv_order), dtype, quantize)

    loader = None if diffusion_model is None else plan(diffusion_model)
    parts = dict.fromkeys(_PARTS if loader else (*_PARTS, "transformer"), lambda name: True)
    folder = model_folder(model, {**parts, "text_encoder": text.is_needed}, report)
    loader = loader or plan(folder / "transformer")
    arch, source = loader.checkpoint.architecture, loader.checkpoint.path
    encoder = text.TextEncoder(folder, dtype)
    encoder.check_prompt(prompt)
    video_vae, audio_vae = vae.open_video_vae(folder / "vae", device), vae.open_audio_vae(folder / "audio_vae")
    for part, has, needs in (
        (encoder.component, encoder.width, arch.text_dim),
        (video_vae, video_vae.model.config.latent_channels, arch.latents_dim),
        (audio_vae, audio_vae.model.config.latent_channels, arch.audio_latents_dim),
    ):
        if has != needs:
            raise H3QError(f"{part.path} has {has} channels, but {source} takes {needs}. Use parts of one model.")
    components = {
        "scheduler": open_scheduler(folder / "scheduler", arch.sigma_shift_video),
        "audio_scheduler": open_scheduler(folder / "audio_scheduler", arch.sigma_shift_audio),
        "vae": video_vae.model,
        "audio_vae": audio_vae.model,
    }
    if loader.checkpoint.qkv_note:
        report.say(loader.checkpoint.qkv_note)
    report.say(
        f"{request.width}x{request.height}, {request.frames} frames ({request.seconds:.2f} s), {request.steps} steps, "
        f"seed {request.seed}, shifts {arch.sigma_shift_video:g} and {arch.sigma_shift_audio:g}, {loader.describe()}, "
        f"{attention} attention"
    )

    with _turn(report, "text encoder", device, "Shorten the prompt"):
        conditioning = encode_prompt(encoder, prompt, device)
    with (
        _turn(report, "loading", device, "Use an INT8 transformer, which needs 21 GB"),
        report.bar("loading", arch.num_layers) as advance,
    ):
        transformer = loader.transformer(device, execution, advance)
    with (
        _turn(report, "denoising", device, "Lower --attn-chunk-budget, to 0.25 say, or make the clip smaller"),
        report.bar("denoising", request.steps) as advance,
    ):
        latents = denoise(transformer, source, request, conditioning, components, advance)
        del transformer
    with _turn(report, "decoding", device, "Make the clip smaller or shorter"):
        frames = vae.decode_video(video_vae, latents.video, request.frames, device)
        sound = vae.decode_audio(audio_vae, latents.audio, device)
    with report.stage("writing"), whole_file(output, force=force) as partial:
        write_mp4(partial, frames, sound, audio_vae.model.config.sampling_rate)
    report.say(f"wrote {output}")
    return Clip(output, request, latents, report.seconds)


@contextmanager
def _turn(report: Report, name: str, device: torch.device, remedy: str) -> Iterator[None]:
    """A timed stage on the device, which leaves its cache empty for the next."""
    with report.stage(name):
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise H3QError(f"{device} ran out of memory in the {name} stage. {remedy}.") from error
        if device.type == "cuda":
            gc.collect()
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
