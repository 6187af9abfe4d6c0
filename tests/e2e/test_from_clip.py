"""``--from`` and ``h3q inspect CLIP``."""

import json
import shutil

import pytest
from PIL import Image

import h3q
from h3q.media.clip_formats import FORMATS
from h3q.media.track import silence
from h3q.media.write import write_audio
from h3q.option_types import parse_loras
from support.runs import SMALL, SMALL_FLAGS, comment_of, same_latents, write_lora


@pytest.fixture(scope="module")
def pipeline(model_folder):
    return h3q.Pipeline(model_folder, progress=False)


@pytest.fixture(scope="module")
def original(pipeline, tmp_path_factory):
    options = SMALL | {"seed": -1, "sampler": "lcm", "flow_shift": 7, "attention": "sol", "sol_tau": 0.123456789}
    return pipeline.generate("A fox\x1b[2J.", tmp_path_factory.mktemp("from") / "a.mp4", crf=30, **options)


def test_a_clip_is_made_again_and_other_options_override(pipeline, original, tmp_path):
    again = pipeline.generate(None, tmp_path / "b.mp4", from_clip=original.path)
    assert again.path.read_bytes() == original.path.read_bytes()
    request = pipeline.check("A hen.", "c.wav", from_clip=original.path, seconds=1, attention="exact").request
    assert (request.prompt, request.seed, request.frames, request.sampler) == (
        "A hen.",
        original.request.seed,
        39,
        "lcm",
    )
    request = pipeline.check(None, "c.wav", from_clip=original.path, preset="default").request
    assert (request.sampler, request.steps) == ("res_multistep", 20)


@pytest.mark.slow
def test_the_command_takes_the_format_too(cli, model_folder, tmp_path):
    first = "-p", "A fox.", *SMALL_FLAGS, "--quantize", "none", "-o", tmp_path / "a.flac"
    assert cli("generate", "--model", model_folder, *first)[0] == 0
    assert cli("generate", "--model", model_folder, "--from", tmp_path / "a.flac", "-o", tmp_path / "b.flac")[0] == 0
    assert (tmp_path / "a.flac").read_bytes() == (tmp_path / "b.flac").read_bytes()


def test_its_files_are_named_and_must_be_given(model_folder, int8_file, pipeline, tmp_path):
    Image.new("RGB", (64, 32), "red").save(image := tmp_path / "red.png")
    Image.new("RGB", (64, 32), "blue").save(other := tmp_path / "blue.png")
    lora = write_lora(tmp_path / "style.safetensors")
    own = h3q.Pipeline(model_folder, diffusion_model=int8_file, progress=False)
    clip = own.generate("A fox.", tmp_path / "a.wav", init_img=image, loras=(lora, 0.5), **SMALL)
    assert str(tmp_path) not in json.dumps(comment_of(clip.path))

    def again(pipeline, **options):
        return pipeline.generate(None, tmp_path / "b.wav", from_clip=clip.path, **options)

    with pytest.raises(h3q.H3QError, match=r"--lora style\.safetensors:0\.5, --init-img red\.png.*int8\.safetensors"):
        again(own)
    with pytest.raises(h3q.H3QError, match=r"with --init-img red\.png\. "):
        again(own, init_img=other, loras=(lora, 0.5))
    with pytest.raises(h3q.H3QError, match=r"with --lora style\.safetensors:0\.5\. "):
        again(own, init_img=image, loras=lora)
    own.check(None, "b.wav", from_clip=clip.path, init_img=image, loras=parse_loras([f"{lora}:1"]))
    with pytest.raises(h3q.H3QError, match=r"another checkpoint: --diffusion-model int8\.safetensors"):
        again(pipeline, init_img=image, loras=(lora, 0.5))
    assert same_latents(again(own, init_img=shutil.copy(image, tmp_path / "renamed.png"), loras=(lora, 0.5)), clip)


def forged(path, settings):
    write_audio(path, silence().during(0, 5), json.dumps(settings), FORMATS[".flac"])
    return path


def test_a_comment_never_names_a_file_to_read_or_write(pipeline, original, tmp_path):
    settings = comment_of(original.path)
    paths = dict.fromkeys(("init_img", "loras", "shots", "soundtrack", "preview", "model"), str(tmp_path / "x.gif"))
    clip = forged(tmp_path / "a.flac", settings | paths | {"options": settings["options"] | paths | {"force": True}})
    assert same_latents(pipeline.generate(None, tmp_path / "b.wav", from_clip=clip), original)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.flac", "b.wav"]
    with pytest.raises(h3q.H3QError, match="already exists"):
        pipeline.generate(None, tmp_path / "b.wav", from_clip=clip)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": 3}, "holds no settings"),
        ({"prompt": "embedding:secret"}, "names an embedding file"),
        ({"seed": "x"}, "damaged settings"),
        ({"options": []}, "damaged settings"),
        ({"options": {"steps": 10**9}}, "damaged settings: steps"),
        ({"files": [["--lora", 3]]}, "damaged settings"),
    ],
)
def test_a_damaged_comment_is_refused_but_can_be_shown(cli, pipeline, original, tmp_path, change, cause):
    clip = forged(tmp_path / "a.flac", comment_of(original.path) | change)
    with pytest.raises(h3q.H3QError, match=rf"a\.flac.* {cause}"):
        pipeline.check(None, "b.wav", from_clip=clip)
    assert cli("inspect", clip)[0] == 0


def test_inspect_shows_a_clips_settings_as_text(cli, original, tmp_path):
    status, out, _ = cli("inspect", original.path)
    assert status == 0
    assert all(text in out for text in ("A fox\\x1b[2J.", str(original.request.seed), "lcm", "--diffusion-model"))
    assert json.loads(cli("inspect", original.path, "--json")[1])["prompt"] == "A fox\x1b[2J."
    status, _, err = cli("inspect", forged(tmp_path / "a.flac", "Someone else's."))
    assert (status, "holds no settings" in err) == (1, True)
