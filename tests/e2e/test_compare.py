"""``h3q compare``, against scikit-image."""

import av
import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import h3q
from h3q.media.write import fit_audio, writing_mp4
from support.helpers import DATA, edited, write_media

LATENTS = DATA / "version1.latents.safetensors"


def clip(path, noise=0.0, gain=1.0):
    ramp = torch.linspace(40, 200, 96).view(1, 1, -1, 1) + 20 * torch.arange(64).view(1, -1, 1, 1).sin()
    frames = (ramp + noise * torch.arange(6).view(-1, 1, 1, 1) * torch.randn(6, 64, 96, 3)).clamp(0, 255).byte()
    tone = gain * 0.3 * torch.arange(8000).div(10).sin().expand(2, -1)
    with writing_mp4(path, 96, 64, fit_audio(tone, 6)) as write:
        write(frames)
    return path


def test_the_figures_and_the_picture(cli, tmp_path):
    paths, frames = [clip(tmp_path / "a.mp4"), clip(tmp_path / "b.mp4", 4, 0.9)], []
    for path in paths:
        with av.open(path) as file:
            frames.append([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    psnrs = [min(100, peak_signal_noise_ratio(a, b)) if (a != b).any() else 100 for a, b in zip(*frames, strict=True)]
    options = {"channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    ssim = np.mean([structural_similarity(a, b, **options) for a, b in zip(*frames, strict=True)])
    result = h3q.compare(*paths)
    assert [result.psnr_mean, result.psnr_min, result.ssim] == pytest.approx([np.mean(psnrs), min(psnrs), ssim], 1e-5)
    assert result.audio_snr == pytest.approx(20, abs=0.5)
    status, out, _ = cli("compare", *paths, "--picture", tmp_path / "a.png")
    assert (status, f"minimum {min(psnrs):.2f} dB (frame 5)" in out, "identical" in out) == (0, True, False)
    assert Image.open(tmp_path / "a.png").width > 1000
    assert "already exists" in cli("compare", *paths, "--picture", tmp_path / "a.png")[2]


def test_sound_is_judged_by_itself(tmp_path):
    result = h3q.compare(clip(tmp_path / "a.mp4"), clip(tmp_path / "b.mp4", gain=0.5))
    assert (result.identical, result.lines()[0], round(result.audio_snr)) == (False, "video: the same", 6)


def test_latents(cli, tmp_path):
    assert cli("compare", LATENTS, LATENTS, "--picture", tmp_path / "a.png")[:2] == (0, "identical\n")

    def nudge(tensors):
        tensors["video"][0, 0, 3, 0, 0] = tensors["video"][0, 0, 3, 0, 0].nextafter(torch.tensor(9.0))
        tensors["audio"] *= 1.01

    result = h3q.compare(LATENTS, edited(LATENTS, tmp_path / "b.safetensors", nudge))
    assert (result.psnr_min, result.audio_snr, result.identical) == (100, pytest.approx(40, 1e-4), False)


def test_clips_that_cant_be_compared(cli, tmp_path):
    first, text = write_media(tmp_path / "a.mkv"), tmp_path / "text.mp4"
    text.write_text("not a clip")
    for other, cause in (
        (write_media(tmp_path / "b.mkv", seconds=1), "length"),
        (clip(tmp_path / "c.mp4"), "size"),
        (write_media(tmp_path / "d.mkv", layout=None), "sound"),
        (LATENTS, "h3q decode"),
        (text, "can't be read"),
        (tmp_path / "absent.mp4", "can't be read"),
    ):
        status, _, err = cli("compare", first, other, "--picture", tmp_path / "a.png")
        assert (status, cause in err, other.name in err, len(err.splitlines())) == (1, True, True, 1)
    assert not list(tmp_path.glob("*.png*"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_fused_and_unfused_are_identical_over_50_steps(cli, model_folder, tmp_path, device):
    options = {"model": model_folder, "width": 64, "height": 64, "video_frames": 22, "device": device}
    for name, choice in (("fused", {}), ("unfused", {"fuse": False}), ("float", {"quantize": "none"})):
        assert (
            h3q.generate("A fox.", tmp_path / f"{name}.mp4", keep_latents=True, **options, **choice).request.steps == 50
        )
    for suffix in (".mp4", ".latents.safetensors"):
        assert cli("compare", tmp_path / f"fused{suffix}", tmp_path / f"unfused{suffix}")[1] == "identical\n"
        assert not h3q.compare(tmp_path / f"fused{suffix}", tmp_path / f"float{suffix}").identical
