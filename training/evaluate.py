"""Make clips with h3q, and print the share of them that follow their prompts."""

import argparse
import json
import logging
import tempfile
from collections import Counter
from pathlib import Path

import torch

import h3q
from h3q.quality.clips import read_signal
from training import world
from training.judge import Verdict, judge
from training.text import first_frame

TASKS = ("text", "keyframe", "reference")
ALL_THREE = "color, direction and pitch"
_MAX_KEYFRAME_ERROR = 0.25  # of the keyframe's difference from an empty ground


def evaluate(
    pipeline: h3q.Pipeline, folder: Path, clips: int, task: str = "text", first_seed: int = 0, **options: object
) -> dict[str, float]:
    """Return the share of clips that pass each check. With an image, the prompt leaves out the color."""
    passed: Counter[str] = Counter()
    size = {"width": world.SIZE, "height": world.SIZE, "video_frames": world.FRAMES}
    for seed in range(first_seed, first_seed + clips):
        torch.manual_seed(seed)
        scene = world.draw_scenes(1)
        words = scene.words(0)
        prompt = world.write_prompt(**words if task == "text" else words | {"color": None})
        path = folder / f"{task}-{seed}-{'-'.join(words.values())}.mp4"
        images = _write_images(scene, task, path.with_suffix(".png"))
        pipeline.generate(prompt, path, seed=seed, force=True, **size | images | options)

        signal = read_signal(path)
        video = torch.stack(list(signal.frames), dim=1) / 255
        checks = _check(judge(video, signal.audio), words)
        if task == "keyframe":
            checks["keyframe kept"] = _starts_like(video, scene)
        passed.update({name: int(is_right) for name, is_right in checks.items()})
    return {name: count / clips for name, count in passed.items()}


def _write_images(scene: world.Scenes, task: str, path: Path) -> dict[str, object]:
    """Write the image that a task needs, and return the option that names it."""
    if task == "keyframe":
        first_frame(scene).save(path)
        return {"init_img": path}
    if task == "reference":
        first_frame(world.draw_lookalikes(scene)).save(path)
        return {"ref_images": [path]}
    return {}


def _check(verdict: Verdict, words: dict[str, str]) -> dict[str, bool]:
    checks = {name: getattr(verdict, name) == word for name, word in words.items()}
    checks[ALL_THREE] = checks["color"] and checks["direction"] and checks["pitch"]
    checks["grows at the swell"] = verdict.in_sync()
    return checks


def _starts_like(video: torch.Tensor, scene: world.Scenes) -> bool:
    keyframe = world.render_video(scene, torch.zeros(1))[0, :, 0]
    return bool((video[:, 0] - keyframe).norm() < _MAX_KEYFRAME_ERROR * (keyframe - world.GROUND).norm())


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--clips", type=int, default=100, help="for each task")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["text"])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder to keep the clips in")
    parser.add_argument("--pipeline", type=json.loads, default={}, help='h3q.Pipeline options: {"quantize": "none"}')
    parser.add_argument("--generate", type=json.loads, default={}, help='generate options: {"sampler": "euler"}')
    arguments = parser.parse_args()
    if arguments.clips < 1:
        parser.error("--clips must be at least 1")

    said = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        repeated = message in said
        said.add(message)
        return not repeated

    notices = logging.StreamHandler()
    notices.addFilter(is_new)
    logging.getLogger("h3q").addHandler(notices)

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            pipeline = h3q.Pipeline(arguments.model, progress=False, **arguments.pipeline)
            for task in arguments.tasks:
                shares = evaluate(pipeline, folder, arguments.clips, task, arguments.first_seed, **arguments.generate)
                results = "; ".join(f"{name} {share:.0%}" for name, share in shares.items())
                print(f"{task}, {arguments.clips} clips: {results}", flush=True)
        except h3q.H3QError as error:
            raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
