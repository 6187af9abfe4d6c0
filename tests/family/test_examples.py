"""The examples of docs/family.md, on the tests' miniatures under the names that the page uses."""

import re
import shlex
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import save_file

from support.clips import write_clip
from support.family import controlnet_tensors, tiny_vae_tensors
from support.runs import write_lora

PAGE = (Path(__file__).parents[2] / "docs" / "family.md").read_text(encoding="utf-8")


def for_the_miniature(command):
    """Return the options that make an example for the released weights small. The last of two is the one taken."""
    if "h3-demo" in shlex.join(command) or command[0] in ("inspect", "quantize"):
        return []
    if command[0] == "image":  # whose references are large, whatever its own size
        return ["--model", "h3-demo/image-model", "--dry-run"]
    small = ["-W", 32, "-H", 32, "--video-frames", 5, "--force"] if command[0] == "generate" else []
    steps = ["--steps", 1] if small and "--preset" not in command else []
    return ["--model", "h3-demo/model", *small, *steps]


@pytest.mark.slow
def test_the_examples_run(cli, pipeline, model_folder, image_model, upscaler_file, tmp_path, monkeypatch):
    """``meaning/test_demo.py`` checks that the demo writes the files that are named ``h3-demo`` here."""
    monkeypatch.chdir(tmp_path)
    (demo := tmp_path / "h3-demo").mkdir()
    for name, path in (("model", model_folder), ("image-model", image_model), ("upscaler.safetensors", upscaler_file)):
        (demo / name).symlink_to(path)
    pipeline.generate("A red ball.", demo / "demo.mp4", width=32, height=32, video_frames=5, steps=1)
    Path("MiniMax-H3-Image").symlink_to(image_model)
    Path("ComfyUI/models/vae").mkdir(parents=True)
    Image.new("RGB", (32, 32)).save("hat.jpg")
    write_clip(Path("pose.mp4"), 5)
    write_lora(re.search(r"--lora (pika\S+)", PAGE)[1])
    save_file(controlnet_tensors(), re.search(r"--control-net (\w+\S+safetensors)", PAGE)[1])
    save_file(tiny_vae_tensors(), "taeh3.safetensors")

    for command in map(shlex.split, re.findall(r"^h3q (.*)", "".join(blocks("sh")).replace("\\\n", ""), re.MULTILINE)):
        status, _, err = cli(*command, *for_the_miniature(command))
        assert status == 0, err
    exec("".join(blocks("python")), {})
    made = {"large.mp4", "both.mp4", "fox.png", "another.webp", "now.webp", "kettle.mp4", "wide.mp4", "fox-seed2.jpg"}
    assert made <= {path.name for path in tmp_path.iterdir()}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
