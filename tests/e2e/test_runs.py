"""Planning a run, never losing one, and making several clips at once."""

import json
import re

import av
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import h3q
from h3q.checkpoint.io.stored import Stored
from h3q.loading.dit_loader import DitLoader
from h3q.pipeline import jobs, sampler
from h3q.pipeline.latents import load_latents
from support.helpers import DATA, edited, metadata_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SMALL = {"width": 64, "height": 32, "video_frames": 22, "steps": 3}
FLAGS = "-W", 64, "-H", 32, "--video-frames", 22, "--steps", 3


def same(a, b):
    return torch.equal(a.latents.video, b.latents.video) and torch.equal(a.latents.audio, b.latents.audio)


@pytest.fixture
def generate(model_folder, tmp_path):
    return lambda name, **options: h3q.generate("A fox.", tmp_path / name, model=model_folder, **SMALL | options)


@pytest.mark.parametrize("keyframe", [False, True])
@pytest.mark.parametrize("stop", [1, 3])
def test_resume_gives_the_same_bits(generate, tmp_path, monkeypatch, device, stop, keyframe):
    Image.new("RGB", (64, 32), "red").save(tmp_path / "first.png")
    options, advance = {"device": device, "init_img": tmp_path / "first.png" if keyframe else None}, jobs.Job.advance

    def interrupted(job, latents, save):
        advance(job, latents, save=save)
        if latents.steps_done == stop:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(jobs.Job, "advance", interrupted)
        with pytest.raises(KeyboardInterrupt):
            generate("a.mp4", **options)
    with pytest.raises(h3q.H3QError, match="holds an earlier run"):
        generate("a.mp4", **options)
    with pytest.raises(h3q.H3QError, match="another seed"):
        generate("a.mp4", resume=True, seed=1, **options)
    assert same(generate("a.mp4", resume=True, **options), generate("b.mp4", offload_to_cpu=True, **options))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.mp4", "b.mp4", "first.png"]


def test_a_failed_decode_keeps_the_latents(cli, generate, model_folder, tmp_path):
    (source,) = (model_folder / "vae").glob("*.safetensors")
    bad = edited(source, tmp_path / "bad.sft", lambda t: t["decoder.proj_out.bias"].fill_(torch.nan))
    with pytest.raises(h3q.H3QError, match=r"bad\.sft gave NaN"):
        generate("a.mp4", vae=bad)
    assert not (tmp_path / "a.mp4").exists()
    assert cli("decode", tmp_path / "a.latents.safetensors", "--model", model_folder, "-o", tmp_path / "a.mp4")[0] == 0
    assert (tmp_path / "a.mp4").read_bytes() == generate("b.mp4").path.read_bytes()
    with av.open(tmp_path / "a.mp4") as clip:
        assert json.loads(clip.metadata["comment"]).items() >= {"prompt": "A fox.", "seed": 42, "steps": 3}.items()


def test_models_load_once_and_a_prompt_is_encoded_once(generate, model_folder, tmp_path, monkeypatch):
    alone, calls = generate("alone.mp4", seed=2), []
    for owner, name in ((sampler, "encode_prompt"), (DitLoader, "transformer")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, name=name: (calls.append(name), real(*a))[1])
    pipeline = h3q.Pipeline(model_folder)
    clips = pipeline.generate(["A hen.", "A fox."], tmp_path / "a.mp4", seed=[1, 2], **SMALL)
    assert [clip.path.stem for clip in clips] == [f"a-prompt{i}-seed{seed}" for i in (1, 2) for seed in (1, 2)]
    assert same(clips[3], alone)
    assert same(pipeline.generate("A fox.", tmp_path / "b.mp4", seed=2, **SMALL), alone)
    assert calls == ["encode_prompt", "encode_prompt", "transformer"]


def test_a_retouched_keyframe_is_encoded_again(generate, model_folder, tmp_path):
    picture, path, pipeline = Image.new("RGB", (2048, 1024), "red"), tmp_path / "a.bmp", h3q.Pipeline(model_folder)
    picture.save(path)
    pipeline.generate("A fox.", tmp_path / "a.mp4", init_img=path, **SMALL)
    picture.paste("blue", (0, 1015, 2048, 1020))
    picture.save(path)
    again = pipeline.generate("A fox.", tmp_path / "b.mp4", init_img=path, **SMALL)
    assert same(again, generate("c.mp4", init_img=path))


def test_a_dry_run_reads_no_weights_and_a_refusal_says_what_fits(cli, model_folder, tmp_path, monkeypatch):
    command = "generate", "-p", "x", "--model", model_folder, "-o", tmp_path / "a.mp4", *FLAGS
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "3")  # clusters set this without torchrun
        patch.setattr(Stored, "read_into", lambda *_: pytest.fail("weights were read"))
        status, out, _ = cli(*command, "--dry-run")
        assert (status, [line.split()[0] for line in out.splitlines()]) == (0, ["text", "denoising", "decoding"])
        status, _, err = cli(*command, "--max-vram", 0.001)
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert cli(*command, "--max-vram", re.search(r"Allow ([\d.]+) GiB", err)[1])[0] == 0


@pytest.mark.parametrize("data", [b"A\nfox.", b"\xef\xbb\xbfA\r\nfox.\r\n", "A\nfox.".encode("utf-16")])
def test_a_prompt_file(cli, model_folder, tmp_path, data):
    (path := tmp_path / "prompt.txt").write_bytes(data)
    status, _, err = cli("generate", "--prompt-file", path, "--model", model_folder, "-o", tmp_path / "a.mp4", *FLAGS)
    if b"\0" in data:
        assert (status, "UTF-8" in err) == (1, True)
    else:
        with av.open(tmp_path / "a.mp4") as clip:
            assert json.loads(clip.metadata["comment"])["prompt"] == "A\nfox."


def test_saved_latents_of_version_1_decode(model_folder, tmp_path):
    saved = DATA / "version1.latents.safetensors"
    with av.open(h3q.decode(saved, tmp_path / "a.mp4", model=model_folder)) as clip:
        assert [(frame.width, frame.height) for frame in clip.decode(video=0)] == [(64, 32)] * 22


@given(
    st.sampled_from(["version", "steps_done", "settings", "frames", "steps"]), st.from_type(int | float | str | None)
)
def test_a_changed_record_loads_or_is_refused(tmp_path_factory, key, value):
    source, path = DATA / "version1.latents.safetensors", tmp_path_factory.getbasetemp() / "changed.safetensors"
    record = json.loads(metadata_of(source)["h3q_latents"])
    (record if key in record else record["settings"])[key] = value
    try:
        latents, settings = load_latents(edited(source, path, metadata={"h3q_latents": json.dumps(record)}))
    except h3q.H3QError as refusal:
        assert path.name in str(refusal)
    else:
        assert (latents.steps_done, settings["frames"]) == (1, 22)
