"""Commands that make and compare clips."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import h3q
from h3q.cli import options
from h3q.errors import H3QError, printable
from h3q.models.dit.budget import DEFAULT_BUDGET, check_budget
from h3q.pipeline import request

_BUDGET_ARG = "minimax_h3_attn_chunk_budget"
_MAX_PROMPT_FILE_BYTES = 2**21

_Model = Annotated[str | None, Option(help="A diffusers-layout folder or a hub id, for the parts not named below.")]
_Vae = Annotated[Path | None, Option(help="ComfyUI's video VAE file.")]
_AudioVae = Annotated[Path | None, Option(help="ComfyUI's audio VAE file.")]
_ComfyModels = Annotated[Path | None, Option(help="A ComfyUI models folder, in which to find the parts.")]
_MaxVram = Annotated[float | None, Option(metavar="GIB", help="GPU memory to stay within. [default: what is free]")]
_MaxRam = Annotated[float | None, Option(metavar="GIB", help="Host memory to stay within. [default: what is free]")]
_Offload = Annotated[bool, Option("--offload-to-cpu", help="Stream every layer instead of keeping any on the GPU.")]
_Output = Annotated[Path, Option("--output", "-o", help="The clip to write.")]


def generate(
    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", help="What the clip shows and sounds like. Repeatable.")
    ] = None,
    prompt_file: Annotated[list[Path] | None, Option(help="A UTF-8 file that holds one prompt. Repeatable.")] = None,
    output: _Output = Path("out.mp4"),
    model: _Model = None,
    diffusion_model: Annotated[Path | None, Option(help="A transformer checkpoint.")] = None,
    llm: Annotated[Path | None, Option(help="ComfyUI's Qwen3-VL text encoder file.")] = None,
    vae: _Vae = None,
    audio_vae: _AudioVae = None,
    comfy_models: _ComfyModels = None,
    lora: options.Loras = None,
    unpruned: options.Unpruned = None,
    init_img: Annotated[Path | None, Option("--init-img", "-i", help="The first frame.")] = None,
    end_img: Annotated[Path | None, Option(help="The last frame.")] = None,
    ref_image: Annotated[
        list[Path] | None, Option("--ref-image", "-r", help="A reference picture. Repeatable.")
    ] = None,
    ref_video: Annotated[list[Path] | None, Option(help="A reference video, with its sound. Repeatable.")] = None,
    ref_audio: Annotated[list[Path] | None, Option(help="A reference sound. Repeatable.")] = None,
    width: Annotated[
        int | None, Option("--width", "-W", help="Rounded up to a multiple of 32. [default: 1344]")
    ] = None,
    height: Annotated[
        int | None, Option("--height", "-H", help="Rounded up to a multiple of 32. [default: 768]")
    ] = None,
    video_frames: Annotated[int | None, Option(help="Rounded up to 17k+5. [default: 124]")] = None,
    seconds: Annotated[float | None, Option(help="The length at 24 fps, instead of --video-frames.")] = None,
    steps: Annotated[int | None, Option(help="Model evaluations. [default: 50, or as trained]")] = None,
    seed: Annotated[list[int] | None, Option("--seed", "-s", help="Repeatable. [default: 42]")] = None,
    flow_shift: Annotated[float | None, Option(help="The video schedule's shift. [default: 12]")] = None,
    sigmas: Annotated[
        str | None, Option(help="The video's noise levels instead of --steps, such as 1,0.9,0.6,0.")
    ] = None,
    quantize: Annotated[str, Option(help="The format that a float transformer gets as it loads, or none.")] = "int8",
    attention: Annotated[
        str | None,
        Option(help="exact; or int8, sol, sol-int8, vsa or vsa-int8: faster and approximate. [default: as trained]"),
    ] = None,
    sparsity: Annotated[
        float | None, Option(help="The share of tiles that VSA skips. [default: as trained, or 0.9]")
    ] = None,
    vsa_tile: Annotated[int | None, Option(help="64, 128 or 256. [default: as trained, or 64]")] = None,
    sol_tau: Annotated[float | None, Option(help="Sol-Attn's threshold; higher is sparser. [default: 1]")] = None,
    cache: Annotated[
        float | None, Option(metavar="THRESHOLD", help="Skip steps that change little, such as 0.04. [default: off]")
    ] = None,
    qkv_order: options.QkvOrder = None,
    attn_chunk_budget: Annotated[
        float | None, Option(help="The most GiB for a group of heads or a chunk of rows; 0 for no limit. [default: 2]")
    ] = None,
    model_args: Annotated[str, Option(help=f"stable-diffusion.cpp's form of the budget: {_BUDGET_ARG}=N.")] = "",
    max_vram: _MaxVram = None,
    max_ram: _MaxRam = None,
    offload_to_cpu: _Offload = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print each stage's memory and downloads, and stop.")] = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the last step of an interrupted run.")] = False,
    keep_latents: Annotated[bool, Option("--keep-latents", help="Keep the latents beside the finished clip.")] = False,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Generate a clip with sound from a prompt, and from keyframes or references if there are any."""
    with _own_device(device) as device:
        prompts = request.checked_prompts([*(prompt or ()), *map(_read_prompt, prompt_file or ())])
        budget, loras, levels = _budget(attn_chunk_budget, model_args), options.parse_loras(lora), _sigmas(sigmas)
        result = h3q.generate(
            prompts,
            output,
            model=model,
            diffusion_model=diffusion_model,
            llm=llm,
            vae=vae,
            audio_vae=audio_vae,
            comfy_models=comfy_models,
            loras=loras,
            unpruned=unpruned,
            init_img=init_img,
            end_img=end_img,
            ref_images=ref_image or (),
            ref_videos=ref_video or (),
            ref_audios=ref_audio or (),
            width=width,
            height=height,
            video_frames=video_frames,
            seconds=seconds,
            steps=steps,
            seed=seed or request.DEFAULT_SEED,
            flow_shift=flow_shift,
            sigmas=levels,
            quantize=quantize,
            attention=attention,
            sparsity=sparsity,
            vsa_tile=vsa_tile,
            sol_tau=sol_tau,
            cache=cache,
            qkv_order=qkv_order,
            attn_chunk_budget=budget,
            max_vram=max_vram,
            max_ram=max_ram,
            offload_to_cpu=offload_to_cpu,
            dry_run=dry_run,
            resume=resume,
            keep_latents=keep_latents,
            device=device,
            force=force,
            parallel=_under_torchrun(),
        )
        leads = not _under_torchrun() or os.environ["RANK"] == "0"
        for line in result.lines() if dry_run and leads else ():
            print(printable(line))


def decode(
    latents: Annotated[Path, Argument(help="A .latents.safetensors file from generate.")],
    output: _Output = Path("out.mp4"),
    model: _Model = None,
    vae: _Vae = None,
    audio_vae: _AudioVae = None,
    comfy_models: _ComfyModels = None,
    max_vram: _MaxVram = None,
    max_ram: _MaxRam = None,
    offload_to_cpu: _Offload = False,
    device: options.Device = None,
    force: options.Force = False,
) -> None:
    """Finish a run whose latents were saved."""
    h3q.decode(
        latents,
        output,
        model=model,
        vae=vae,
        audio_vae=audio_vae,
        comfy_models=comfy_models,
        max_vram=max_vram,
        max_ram=max_ram,
        offload_to_cpu=offload_to_cpu,
        device=device,
        force=force,
    )


def compare(
    a: Annotated[Path, Argument(help="The reference: a clip, or a .latents.safetensors file.")],
    b: Annotated[Path, Argument(help="Another of the same kind, size and length.")],
    picture: Annotated[
        Path | None, Option("--picture", "-o", help="Write a PNG of frames side by side, with the error over time.")
    ] = None,
    force: options.Force = False,
) -> None:
    """Measure how far one clip is from another: video PSNR and SSIM, and audio SNR."""
    print("\n".join(h3q.compare(a, b, picture=picture, force=force).lines()))


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _own_device(device: str | None) -> AbstractContextManager[str | None]:
    if not _under_torchrun():
        return nullcontext(device)
    from h3q.cli.torchrun import joined

    return joined(device)


def _read_prompt(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            prompt = file.read(_MAX_PROMPT_FILE_BYTES + 1).strip()
    except UnicodeDecodeError:
        prompt = "\0"
    if "\0" in prompt or not 0 < len(prompt) <= _MAX_PROMPT_FILE_BYTES:
        raise H3QError(f"{path} is empty, too long or not UTF-8 text. Save the prompt in it as UTF-8.")
    return prompt


def _sigmas(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(level) for level in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise H3QError(f"--sigmas is '{text}'. Give numbers with commas between them, such as 1,0.9,0.6,0.") from None


def _budget(option: float | None, model_args: str) -> float:
    budgets = set() if option is None else {check_budget(option)}
    for argument in filter(str.strip, model_args.replace(";", ",").split(",")):
        name, _, value = argument.partition("=")
        if name.strip() != _BUDGET_ARG:
            raise H3QError(f"--model-args has '{name}', which h3q doesn't know. It takes only {_BUDGET_ARG}=N.")
        try:
            budgets.add(check_budget(float(value)))
        except ValueError:
            raise H3QError(f"{_BUDGET_ARG} is '{value}'. Give a finite number of GiB, or 0 for no chunks.") from None
    if len(budgets) > 1:
        raise H3QError("the attention chunk budget is given twice, with different values. Give it once.")
    return budgets.pop() if budgets else DEFAULT_BUDGET
