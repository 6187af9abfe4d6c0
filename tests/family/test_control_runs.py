"""``--control-net``, from files to the hint. ``test_controlnet.py`` checks what the transformer does with that."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

import h3q
from h3q.loading.vae import open_video_vae
from h3q.models.dit.transformer import Transformer
from h3q.models.video_encoder import encode_videos
from h3q.sampling.latents import video_to_rows
from support.clips import moving_bar, write_clip
from support.family import controlnet_tensors
from support.runs import count_calls, same_latents

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A ControlNet, clips of 5 and 30 frames, and a mask of their right half."""
    folder = tmp_path_factory.mktemp("control")
    save_file(controlnet_tensors(), folder / "net.safetensors")
    write_clip(folder / "short.mkv", 5)
    write_clip(folder / "long.mkv", 30)
    Image.fromarray(np.pad(np.full((32, 32), 255, np.uint8), ((0, 0), (32, 0)))).save(folder / "right.png")
    return folder


@pytest.fixture(scope="module")
def encode(model_folder):
    vae = open_video_vae(model_folder / "vae", model_folder / "vae", CPU)
    return lambda frames: encode_videos(vae, [torch.from_numpy(frames)], CPU)[0]


@pytest.fixture
def run(pipeline, folder, tmp_path, monkeypatch):
    """Generate with the ControlNet. Returns the clip, and what each step was told to follow."""
    calls = count_calls(monkeypatch, Transformer, "predict")

    def run(name="a.wav", prompt="A fox.", **options):
        calls.clear()
        options = {"control_net": folder / "net.safetensors", "steps": 1} | options
        return pipeline.generate(prompt, tmp_path / name, **options), [call[-1] for call in calls]

    return run


@pytest.mark.slow
def test_each_window_follows_its_part_and_the_last_frame_is_held(run, folder, encode):
    clip, controls = run(control_video=folder / "long.mkv", control_strength=0.5, window=22, overlap=5)
    assert (clip.request.width, clip.request.height, clip.request.frames) == (64, 32, 39)
    latents = encode(moving_bar(30)[np.arange(39).clip(max=29)])
    for control, time in zip(controls, (slice(0, 7), slice(5, 12)), strict=True):
        assert torch.equal(control.hint, video_to_rows(F.pad(latents[:, :, time], (0, 0, 0, 0, 0, 0, 0, 25))))
        assert control.strength == 0.5


def test_it_acts_by_its_strength_and_is_recorded(run, folder, tmp_path):
    video = {"control_video": folder / "short.mkv"}
    plain, _ = run("plain.wav", control_net=None, width=64, height=32, video_frames=5)
    assert same_latents(run("off.wav", control_strength=0, **video)[0], plain)
    followed, _ = run("on.wav", control_strength=0.7, keep_latents=True, **video)
    assert not same_latents(followed, plain)
    assert same_latents(run("again.wav", None, from_clip=followed.path, **video)[0], followed)
    with pytest.raises(h3q.H3QError, match=r"was made with --control-net net\.safetensors"):
        run("lacking.wav", None, from_clip=followed.path, control_net=None)
    with pytest.raises(h3q.H3QError, match="another control net"):
        run("on.wav", resume=True, **video)


@pytest.mark.parametrize("source", ["init_video", "control_video"])
def test_inpainting(run, folder, encode, source):
    clip, [control] = run(mask=folder / "right.png", **{source: folder / "short.mkv"})
    masked = moving_bar(5)
    masked[:, :, 32:] = 0
    visible = torch.tensor([1.0, 1, 0, 0]).expand(1, 1, 2, 2, 4)
    assert torch.equal(
        control.hint, video_to_rows(torch.cat((torch.zeros(1, 24, 2, 2, 4), visible, encode(masked)), 1))
    )
    assert torch.equal(clip.latents.video[..., :2], encode(moving_bar(5))[..., :2])


def test_a_strength_of_0_turns_a_pipelines_controlnet_off(pipeline, model_folder, folder):
    with_net = h3q.Pipeline(model_folder, control_net=folder / "net.safetensors", device="cpu", progress=False)

    def notes(pipeline, **options):
        masked = {"init_video": folder / "short.mkv", "mask": folder / "right.png"}
        return next(pipeline.stream("A fox.", "a.wav", dry_run=True, **masked, **options)).notes

    assert notes(with_net, control_strength=0) == notes(pipeline) != notes(with_net)


def test_with_continue_its_frames_count_from_the_start_of_the_output(run, folder, encode, tmp_path):
    lead = write_clip(tmp_path / "lead.mkv", 8)
    _, [control] = run(control_video=folder / "long.mkv", continue_from=lead, overlap=5, video_frames=22)
    assert torch.equal(control.hint[:, :96], video_to_rows(encode(moving_bar(30)[3:25])))
    with pytest.raises(h3q.H3QError, match="ends within the clip"):
        run("b.wav", control_video=folder / "short.mkv", continue_from=lead, overlap=5, video_frames=22)


def test_in_a_shot_list_only_the_shots_with_a_control_video_use_it(run, folder, tmp_path):
    first = f"[[shot]]\nprompt = 'A fox.'\ncontrol_video = '{folder / 'short.mkv'}'\n"
    (tmp_path / "shots.toml").write_text(f"{first}[[shot]]\nprompt = 'A hen.'\nvideo_frames = 5")
    _, controls = run(prompt=None, shots=tmp_path / "shots.toml")
    assert [control is not None for control in controls] == [True, False]


def test_refusals(run, folder, upscaler_file):
    video = folder / "short.mkv"
    for options, message in (
        ({}, "nothing to follow"),
        ({"control_net": None, "control_video": video}, "--control-video needs a ControlNet"),
        ({"control_net": None, "control_strength": 0.5}, "--control-strength needs a ControlNet"),
        ({"control_net": upscaler_file, "control_video": video}, "This one is for --upscaler"),
    ):
        with pytest.raises(h3q.H3QError, match=message):
            run(**options)


def test_a_lists_strength_is_for_the_shots_that_have_a_control_video(pipeline, folder, tmp_path):
    shots = f"prompt = 'A fox.'\n[[shot]]\ncontrol-video = '{folder / 'short.mkv'}'\n[[shot]]\nvideo-frames = 5"
    (tmp_path / "shots.toml").write_text(shots)
    options = {"control_net": folder / "net.safetensors", "control_strength": 0.8, "dry_run": True}
    planned = next(pipeline.stream(None, tmp_path / "a.wav", shots=tmp_path / "shots.toml", **options))
    assert any(note.startswith("shot 2, t2va") for note in planned.notes)


def test_a_clip_is_continued_to_the_end_of_the_control_video(pipeline, folder):
    options = {"control_net": folder / "net.safetensors", "control_video": folder / "long.mkv", "overlap": 5}
    assert pipeline.check("A fox.", "a.mp4", continue_from=folder / "short.mkv", **options).frames == 39
