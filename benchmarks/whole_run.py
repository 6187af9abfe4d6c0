"""A whole run under a hard allocator cap: each stage's time, and its planned and measured peaks.

python benchmarks/whole_run.py FOLDER --max-vram 4 [60 ...] [--max-ram 12] [--cold] [--task ref2va] [--llm llm_nvfp4]
    [--transformer omniref --steps 8]

FOLDER comes from full_size.py. Several caps run in turn, and only the first one's RAM is that of a new process.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # as the command does

import psutil
import torch
from loading import uncache
from PIL import Image

import h3q
from h3q.media.track import Track
from h3q.media.write import writing_video

GIB = 2**30


def watch_stages(events):
    """Read a stream. Return its clip, when each step ended, and each stage's allocated and reserved VRAM, and RAM."""
    process = psutil.Process()
    ram = []

    def sample():
        while True:
            ram.append(process.memory_info().rss)
            time.sleep(0.05)

    threading.Thread(target=sample, daemon=True).start()
    peaks = {}
    step_ends = []
    for event in events:
        if isinstance(event, h3q.StageStarted):
            torch.cuda.reset_peak_memory_stats()
            ram[:] = [process.memory_info().rss]
        elif isinstance(event, h3q.StepDone):
            step_ends.append(time.perf_counter())
        elif isinstance(event, h3q.StageDone):
            peaks[event.stage] = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), max(ram)
    return event.clip, step_ends, peaks


def media_for(task, folder):
    """Keyframes at both ends, or a picture and 2.3 s of video with sound as references."""
    Image.effect_noise((1344, 768), 60).save(picture := folder / "picture.png")
    if task != "ref2va":
        return {"init_img": picture, "end_img": picture} if task == "fl2va" else {}
    frames = torch.arange(56, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 768, 1344, 3).contiguous()
    video = folder / "video.mp4"
    with writing_video(video, 1344, 768, Track(0.1 * torch.randn(2, 80000)).during(0, len(frames))) as write:
        write(frames)
    return {"ref_images": [picture], "ref_videos": [video]}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-vram", type=float, nargs="+", required=True)
    parser.add_argument("--max-ram", type=float)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--frames", type=int, default=124)
    parser.add_argument("--task", choices=("t2va", "fl2va", "ref2va"), default="t2va")
    parser.add_argument("--transformer", default="transformer")
    parser.add_argument("--llm", default="llm")
    parser.add_argument("--cold", action="store_true", help="drop the files from the page cache first")
    args = parser.parse_args()
    for max_vram in args.max_vram:
        run_within(max_vram, args)


def run_within(max_vram, args):
    names = {"diffusion_model": args.transformer, "llm": args.llm, "vae": "vae", "audio_vae": "audio_vae"}
    files = {option: args.folder / f"{name}.safetensors" for option, name in names.items()}
    for path in files.values() if args.cold else ():
        uncache(path)
    torch.cuda.set_per_process_memory_fraction(max_vram * GIB / torch.cuda.mem_get_info()[1])
    with tempfile.TemporaryDirectory() as out:
        limits = {"max_vram": max_vram, "max_ram": args.max_ram}
        pipeline = h3q.Pipeline(args.folder, keep_loaded=False, **files, **limits)
        options = {"steps": args.steps, "video_frames": args.frames} | media_for(args.task, Path(out))
        clip, step_ends, peaks = watch_stages(pipeline.stream("A fox. " * 70, f"{out}/clip.mp4", **options))
    print(*clip.plan.lines(), sep="\n")
    planned = {stage.name: stage.peak for stage in clip.plan.stages}
    print(torch.cuda.get_device_name(), "| GiB: VRAM planned, allocated, reserved; RAM planned, measured")
    for name, (allocated, reserved, ram) in peaks.items():
        plan = planned.get(name, planned["denoising"])
        sizes = "".join(f"{size / GIB:7.2f}" for size in (plan.vram, allocated, reserved, plan.ram, ram))
        print(f"{name:<13}{clip.seconds[name]:7.1f} s{sizes}")
    print(f"a step after the first: {statistics.median(end - start for start, end in pairwise(step_ends)):.3f} s")
    print("checksum of the latents:", clip.latents.video.double().sum().item())


if __name__ == "__main__":
    main()
