"""Run the text, keyframe and reference examples of MiniMax's repository from a ComfyUI folder, under a 6 GiB cap.

python benchmarks/comfy_examples.py FOLDER --official CLONE [--examples t2va fl2va ref2va] [--together]

FOLDER is filled, if it is new, with 63 GB of random weights under the published names, formats and sizes. CLONE is a
clone of MiniMax-AI/MiniMax-H3, of which only these are read: scripts/readme/reproducible-768p-*-request.sh,
tokenizer/, assets/fl2va.mp4 and assets/ref2va.mp4. The examples' own images, video and audio are on the web, so they
are taken from those two clips. Each example is one `h3q generate` process. The exit status is 1 if any fails.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
import comfy_install
import numpy as np
import psutil

from h3q.arithmetic import GIB, round_up

TASKS = ("t2va", "fl2va", "ref2va")
FPS = 24
SAMPLE_RATE = 32000
REFERENCE_AUDIO_SECONDS = 5
MINIATURE_REFERENCE_FRAMES = 56
# `python -m h3q`, with PyTorch's allocator capped first and its peak printed last.
CAPPED_H3Q = """
import atexit, runpy, sys, torch

cap = float(sys.argv.pop(1))
if torch.cuda.is_available():
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    peaks, reset = [], torch.cuda.reset_peak_memory_stats

    def record_and_reset(*args, **kwargs):
        peaks.append(torch.cuda.max_memory_reserved())
        reset(*args, **kwargs)

    torch.cuda.reset_peak_memory_stats = record_and_reset
    atexit.register(lambda: print("peak reserved bytes", max([*peaks, torch.cuda.max_memory_reserved()])))
    print("device:", torch.cuda.get_device_name(), flush=True)
runpy.run_module("h3q", run_name="__main__", alter_sys=True)
"""


@dataclass
class Example:
    task: str
    arguments: list  # of `h3q`
    clip: Path
    shape: tuple  # the frames, width and height that the clip must have


@dataclass
class Result:
    status: int
    log: str
    seconds: float
    peak_ram: int
    clip: str  # a description of the mp4
    passed: bool


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path)
    add("--official", type=Path, required=True, metavar="CLONE")
    add("--examples", nargs="+", choices=TASKS, default=TASKS)
    add("--together", action="store_true", help="run them at once, each under its own cap and share of the RAM")
    add("--share-transformers", action="store_true", help="make the two transformers one file, which saves 21 GB")
    add("--miniature", action="store_true", help="tiny models and clips, to try this script on a CPU")
    add("--build-only", action="store_true")
    add("--steps", type=int, default=2)
    add("--max-vram", type=float, default=6, help="the cap, in GiB")
    add("--seconds", type=float, help="instead of each example's own length")
    add("--timeout", type=float, default=1800, help="seconds after which an example is stopped")
    add("--logs", type=Path, help="the folder for each example's output; by default FOLDER/output")
    return parser.parse_args()


def read_request(official, task):
    """Return the JSON that an example's shell script posts."""
    script = official / "scripts" / "readme" / f"reproducible-768p-{task}-request.sh"
    body = re.search(r"<<'JSON'\n(.*?)\nJSON\n", script.read_text(encoding="utf-8"), re.DOTALL)
    return json.loads(body[1])


def save_first_frame(clip, path):
    with av.open(clip) as container:
        next(container.decode(video=0)).to_image().save(path)
    return path


def read_audio(container):
    """Return a clip's audio as rows of two 16-bit samples."""
    resampler = av.AudioResampler("s16", "stereo", SAMPLE_RATE)
    frames = [out for frame in container.decode(audio=0) for out in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray().reshape(-1, 2) for frame in frames])


def save_audio(clip, path):
    with av.open(clip) as container, wave.open(str(path), "wb") as output:
        output.setparams((2, 2, SAMPLE_RATE, 0, "NONE", ""))
        output.writeframes(read_audio(container)[: REFERENCE_AUDIO_SECONDS * SAMPLE_RATE].tobytes())
    return path


def save_small_video(clip, path):
    """Save the start of a clip at a size that a CPU can take."""
    with av.open(clip) as container, av.open(path, "w") as output:
        stream = output.add_stream("libx264", FPS, width=96, height=64)
        for frame in islice(container.decode(video=0), MINIATURE_REFERENCE_FRAMES):
            output.mux(stream.encode(av.VideoFrame.from_image(frame.to_image().resize((96, 64)))))
        output.mux(stream.encode())
    return path


def condition_arguments(condition, args):
    """Return the option that gives one of an example's conditions, with media from the clone's clips."""
    inputs = args.folder / "input"
    keyframe_clip = args.official / "assets" / "fl2va.mp4"
    reference_clip = args.official / "assets" / "ref2va.mp4"
    if condition["type"] == "audio":
        return ["--ref-audio", save_audio(keyframe_clip, inputs / "voice.wav")]
    if condition["type"] == "video":
        video = save_small_video(reference_clip, inputs / "video.mp4") if args.miniature else reference_clip
        return ["--ref-video", video]
    image = save_first_frame(keyframe_clip, inputs / "image.png")
    if condition["role"] == "reference":
        return ["--ref-image", image]
    return ["--init-img" if condition["frame_index"] == 0 else "--end-img", image]


def prepare(task, args):
    """Write an example's inputs, and return its command."""
    request = read_request(args.official, task)
    prompt_file = args.folder / "input" / f"{task}.txt"
    prompt_file.write_text(request["prompt"], encoding="utf-8")
    clip = args.folder / "output" / f"{task}.mp4"
    for old in clip.parent.glob(f"{task}.*"):
        old.unlink()
    width, height = (96, 64) if args.miniature else (1344, 768)
    seconds = args.seconds or (1 if args.miniature else request["target"]["duration_seconds"])
    frames = round_up(round(seconds * FPS) - 5, 17) + 5

    arguments = ["generate", "--comfy-models", args.folder / "models", "--prompt-file", prompt_file]
    for condition in request["conditions"]:
        arguments += condition_arguments(condition, args)
    arguments += ["-W", width, "-H", height, "--seconds", seconds, "--seed", request["seed"], "-o", clip]
    arguments += ["--steps", args.steps, "--max-vram", args.max_vram]
    if args.miniature:
        arguments += ["--model", args.folder / "configs"]  # only for the sizes
    if args.together:  # otherwise each would plan on having all the RAM that is free
        share = 0.9 * psutil.virtual_memory().available / GIB / len(args.examples)
        arguments += ["--max-ram", round(share, 1)]
    return Example(task, [str(argument) for argument in arguments], clip, (frames, width, height))


def run(example, args):
    """Run one example in its own process, and print its output once it ends."""
    environment = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"} if sys.platform == "linux" else {}  # as h3q does
    environment |= os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "200"}
    command = [sys.executable, "-c", CAPPED_H3Q, str(args.max_vram * GIB), *example.arguments]
    log_file = args.logs / f"{example.task}.log"
    start = time.perf_counter()
    with log_file.open("wb") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
        peak_ram = watch(process, start + args.timeout)
    seconds = time.perf_counter() - start
    log = log_file.read_text(encoding="utf-8", errors="replace")
    print(f"\n$ h3q {shlex.join(example.arguments)}\n{log[-2500:]}", flush=True)
    clip, is_right = check_clip(example)
    return Result(process.returncode, log, seconds, peak_ram, clip, is_right and process.returncode == 0)


def watch(process, deadline):
    """Wait for a process, stopping it at the deadline, and return its peak resident memory."""
    peak = 0
    try:
        while process.poll() is None and time.perf_counter() < deadline:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
    finally:
        if process.poll() is None:
            process.kill()
            process.communicate()
    return peak


def check_clip(example):
    """Describe an mp4, and say whether it has the right frames and audio of the same length, neither of them blank."""
    try:
        with av.open(example.clip) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_type = "AUTO"
            frames = container.decode(stream)
            first = next(frames).to_ndarray(format="rgb24")
            shape = (1 + sum(1 for _ in frames), first.shape[1], first.shape[0])
        with av.open(example.clip) as container:
            audio = read_audio(container)
    except (av.FFmpegError, OSError, IndexError, StopIteration, ValueError) as error:
        return f"unreadable ({type(error).__name__})", False
    audio_seconds = len(audio) / SAMPLE_RATE
    faults = {
        "wrong frames": shape != example.shape,
        "wrong audio length": abs(audio_seconds - shape[0] / FPS) > 0.1,
        "blank": first.min() == first.max(),
        "silent": not audio.any(),
    }
    found = [name for name, present in faults.items() if present]
    return ", ".join([f"{shape[0]} of {shape[1]}x{shape[2]}", f"{audio_seconds:.2f} s audio", *found]), not found


def figures(result):
    """Return one column of the table, by row name."""

    def largest(pattern, form, unit=1):
        values = [float(value.replace(",", "")) / unit for value in re.findall(pattern, result.log)]
        return format(max(values), form) if values else "-"

    kernels = re.search(r"^kernels: (.+)", result.log, re.MULTILINE)
    stages = re.findall(r"^(?!note:)([a-zA-Z][\w ]*): (\d+\.\d+) s\b", result.log, re.MULTILINE)
    return {
        "passed": "yes" if result.passed else "NO",
        "exit status": str(result.status),
        "kernels": kernels[1].strip() if kernels else "not Triton",
        "tokens": largest(r"(\d[\d,]*) tokens", ",.0f"),
        "VRAM planned, GiB": largest(r"VRAM +(\d+\.\d+) GiB", ".2f"),
        "VRAM reserved, GiB": largest(r"peak reserved bytes (\d+)", ".2f", GIB),
        "RAM, GiB": f"{result.peak_ram / GIB:.2f}",
        "frames and audio": result.clip,
        "whole process, s": f"{result.seconds:.1f}",
    } | {f"{name}, s": seconds for name, seconds in stages}


def print_table(results):
    columns = {task: figures(result) for task, result in results.items()}
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [["", *columns], *([name, *(column.get(name, "-") for column in columns.values())] for name in names)]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def main():
    args = parse_arguments()
    args.logs = args.logs or args.folder / "output"
    comfy_install.build(
        args.folder, args.official, args.examples, miniature=args.miniature, share_transformers=args.share_transformers
    )
    if args.build_only:
        return
    for folder in (args.folder / "input", args.folder / "output", args.logs):
        folder.mkdir(parents=True, exist_ok=True)
    examples = [prepare(task, args) for task in args.examples]
    with ThreadPoolExecutor(len(examples) if args.together else 1) as pool:
        results = dict(zip(args.examples, pool.map(lambda example: run(example, args), examples), strict=True))
    print_table(results)
    sys.exit(0 if all(result.passed for result in results.values()) else 1)


if __name__ == "__main__":
    main()
