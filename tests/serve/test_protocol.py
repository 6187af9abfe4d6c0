"""What each form of request becomes. The expected sizes and lengths are those that SGLang and vLLM-Omni document."""

import json
from base64 import b64encode, encodebytes, urlsafe_b64encode
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import quote, quote_from_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from h3q import config
from h3q.option_types import PATH, TEXT
from h3q.options import option, option_names
from h3q.serve import intake
from h3q.serve.options import MEDIA, PLAIN, sort_options
from support.media_files import write_media
from support.servers import FakePipeline, data_uri, png

RED, BLUE = png("red"), png("blue", (30, 60))


def checked(client, response):
    assert response.status_code == 200, response.text
    return client.pipeline.checked[-1]


def as_json(client, **fields):
    return checked(client, client.post("/v1/videos", json={"prompt": "A fox.", **fields}))


def as_form(client, files=(), **fields):
    parts = [(name, (None, str(value))) for name, value in {"prompt": "A fox.", **fields}.items()]
    parts += [(name, ("upload", content, "application/octet-stream")) for name, content in files]
    return checked(client, client.post("/v1/videos", files=parts))


def condition(role, kind, content, **more):
    return {"role": role, "type": kind, "uri": data_uri(content), **more}


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media") / "a.mov", seconds=3).read_bytes()


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    return write_media(tmp_path_factory.mktemp("media") / "a.wav", seconds=4, fps=0).read_bytes()


@pytest.mark.parametrize(
    ("edge", "ratio", "size"),
    [
        (768, "16:9", (1344, 768)),
        (768, "auto", (1344, 768)),
        (768, "21:9", (1536, 672)),
        (768, "4:3", (1024, 768)),
        (768, "9:16", (768, 1344)),
        (64, "16:9", (128, 64)),
        (1536, "16:9", (2720, 1536)),
    ],
)
def test_a_target_gives_the_canvas_and_overrides_size(idle, edge, ratio, size):
    options = as_json(idle, size="32x32", target={"short_edge": edge, "aspect_ratio": ratio})
    assert (options["width"], options["height"]) == size


@pytest.mark.parametrize(("seconds", "frames"), [(4, 107), (5, 124), (5.17, 124), (15, 362), (0.1, 5)])
def test_seconds_round_to_frames_and_then_up_to_the_grid(idle, seconds, frames):
    assert as_json(idle, seconds="9", target={"duration_seconds": seconds})["video_frames"] == frames


def test_a_form_rounds_its_sides_down_and_takes_its_length_by_precedence(idle):
    options = as_form(idle, size="720x1280", aspect_ratio="16:9", seconds=4, fps=24, guidance_scale="1.0")
    assert options == {"width": 704, "height": 1280, "video_frames": 107}
    assert idle.jobs(limit=1)[0]["notes"] == ["the width of 720 becomes 704, a multiple of 32"]
    assert as_form(idle, seconds=4, num_frames=30)["video_frames"] == 39
    assert as_form(idle, num_frames=30, extra_params='{"duration": 8.7}')["video_frames"] == 209
    assert as_form(idle)["video_frames"] == 209


def test_the_servers_own_size_length_and_preset_fill_in(start):
    client = start(options={"width": 96, "height": 64, "video_frames": 39, "preset": "reference"}, works=False)
    assert as_form(client) == {"width": 96, "height": 64, "video_frames": 39, "preset": "reference"}
    assert as_form(client, width=32) == {"width": 32, "height": 64, "video_frames": 39, "preset": "reference"}
    options = as_form(client, [("input_reference", BLUE)])
    assert (options["width"], options["height"]) == (64, 128)
    assert client.get("/v1/models").json()["data"][0]["sizes"]["1:1"] == "64x64"


def test_conditions_become_keyframes_references_or_guides(idle, video, audio):
    first = condition("keyframe", "image", BLUE, frame_index=0)
    last = condition("keyframe", "image", RED, frame_index=-1)
    options = as_json(idle, task="fl2va", conditions=[first, last], target={"short_edge": 64, "aspect_ratio": "auto"})
    assert options == {"init_img": BLUE, "end_img": RED, "width": 64, "height": 128}

    references = [condition("reference", "video_audio", video), condition("reference", "audio", audio)]
    options = as_json(idle, task="ref2va", conditions=[last, condition("reference", "image", BLUE), *references])
    assert [options[name] for name in ("ref_images", "ref_videos", "ref_audios")] == [[BLUE], [video], [audio]]
    assert options["guides"] == [[-1, RED]]


def test_the_only_reference_with_sound_gives_the_length(idle, audio):
    references = [condition("reference", "image", RED), condition("reference", "audio", audio)]
    assert as_json(idle, conditions=references)["video_frames"] == 107


def test_uploads_are_sorted_by_what_they_hold(idle, video, audio):
    options = as_form(idle, [("input_references", content) for content in (audio, RED, video, BLUE)])
    assert [options[name] for name in ("ref_images", "ref_videos", "ref_audios")] == [[RED, BLUE], [video], [audio]]
    options = as_form(idle, [("input_references", RED), ("input_references", BLUE)])
    assert (options["init_img"], options["end_img"]) == (RED, BLUE)
    assert as_form(idle, [("input_reference", RED)], extra_params='{"frame_indices": [-1]}')["end_img"] == RED
    assert as_form(idle, [("input_reference", RED)], extra_params='{"task": "ref2va"}')["ref_images"] == [RED]
    options = as_form(idle, [("input_reference", RED)], audio_reference=json.dumps({"audio_url": data_uri(audio)}))
    assert (options["ref_images"], options["ref_audios"]) == ([RED], [audio])


def test_the_openai_sdks_brackets_are_objects(idle):
    fields = {"target[short_edge]": 64, "target[aspect_ratio]": "1:1", "input_reference[image_url]": data_uri(RED)}
    assert as_form(idle, **fields) == {"width": 64, "height": 64, "video_frames": 209, "init_img": RED}


def test_h3qs_own_options_arrive_alike_in_either_form(idle, video):
    plain = {"sampler": "lcm", "audio_shift": 2.5, "crf": 20, "keep_latents": True, "strength": 0.5, "window": 48}
    wanted = plain | {"sigmas": (1, 0.5, 0), "audio_mask": ((1, 2),), "init_video": video, "mask": RED}
    wanted |= {"guides": [[4, RED], [-1, BLUE]], "seed": 7}
    texts = {"sigmas": "1,0.5", "audio_mask": "1:2", "seed": "7"}
    uploads = [("init_video", video), ("mask", RED), ("guides[4]", RED), ("guides[-1]", BLUE)]
    assert as_form(idle, uploads, **plain, **texts) == wanted
    uris = {
        "init_video": data_uri(video),
        "mask": data_uri(RED),
        "guides": [[4, data_uri(RED)], f"-1:{data_uri(BLUE)}"],
    }
    assert as_json(idle, extra_body=plain, sigmas=[1, 0.5], audio_mask=[[1, 2]], seed=7, **uris) == wanted


@pytest.mark.parametrize("name", ["continue_from", "init_video", "control_video", "from_clip"])
def test_a_clip_that_is_given_sets_the_size_and_length(idle, video, name):
    assert as_form(idle, [(name, video)]) == {name: video}


def test_a_jobs_options_make_the_same_request_again(idle):
    job = idle.create(seed=2**63 + 1, n=2, quality="high", ref_images=[data_uri(RED)], guides=[[2, data_uri(BLUE)]])
    first = idle.pipeline.checked[-1]
    assert first["cache"] == 0.04
    assert as_json(idle, **job["options"]) == first
    assert idle.jobs(limit=1)[0]["seeds"] == job["seeds"] == [2**63 + 1, 2**63 + 2]


@pytest.mark.parametrize(("own", "asked", "run"), [(8, 9, 8), (8, 8, 8), (4, 5, 4), (20, 9, 9), (20, 21, 21)])
def test_steps_are_forwards_but_a_few_step_model_takes_one_more(start, own, asked, run):
    client = start(FakePipeline(own_steps=own), works=False)
    assert client.create(num_inference_steps=asked)["total_steps"] == run


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": None}, "prompt is missing"),
        ({"prompt": ["a", "b"]}, "not text"),
        ({"num_inference_steps": 0}, "1 to 1000"),
        ({"num_inference_steps": 1001}, "1 to 1000"),
        ({"steps": 4}, "given twice"),
        ({"size": "8193x64"}, "1 to 8192"),
        ({"size": "big"}, "WIDTHxHEIGHT"),
        ({"duration": 301}, "to 300"),
        ({"target": {"aspect_ratio": "0:1"}}, "16:9"),
        ({"target": {"edge": 1}}, "no option edge"),
        ({"fps": 30}, "only with 24"),
        ({"negative_prompt": "blur"}, "negative_prompt"),
        ({"guidance_scale": 5}, "guidance_scale"),
        ({"sede": 1}, "Did you mean seed?"),
        ({"n": 11}, "1 to 10"),
        ({"seed": list(range(11))}, "11 seeds"),
        ({"output_format": "png"}, "mp4, mkv"),
        ({"task": "fl2va"}, "makes it t2va"),
        ({"task": "t2va", "input_reference": data_uri(RED)}, "makes it fl2va"),
        ({"input_references": [data_uri(RED)] * 3}, "task ref2va"),
        ({"conditions": [condition("keyframe", "image", RED, frame_index=0)] * 2}, "two keyframes"),
        ({"conditions": [condition("keyframe", "audio", RED, frame_index=0)]}, "one of image"),
        ({"conditions": [condition("reference", "video_audio", RED)]}, "no sound"),
        ({"init_img": "data:image/png;base64,@@@"}, "not valid base64"),
        ({"init_img": "data:,"}, "is empty"),
        ({"guides": [[0, data_uri(RED)]] * 65}, "over 64 files"),
    ],
)
def test_a_bad_request_is_refused_by_name_and_leaves_nothing(idle, fields, words):
    before = sorted(idle.data_dir.iterdir())
    assert words in idle.refusal(**fields)
    assert sorted(idle.data_dir.iterdir()) == before


@pytest.mark.parametrize(
    ("kind", "body", "status", "words"),
    [
        ("application/json", b'{"prompt": ', 400, "not valid JSON"),
        ("application/json", b"[" * 100_000, 400, "not valid JSON"),
        ("application/json", b"[" + b"0," * 300_000 + b"0]", 400, "JSON values"),
        ("application/json", b"\xff\xfe", 400, "not valid JSON"),
        ("application/json", b"[]", 400, "not a JSON object"),
        ("application/json", b'{"prompt": "a", "\\ud800": 1}', 400, "no option"),
        ("application/x-www-form-urlencoded", b'{"prompt": "a"}', 400, "Content-Type"),
        ("application/x-www-form-urlencoded", b"prompt=a&seed=1&seed[a]=2", 400, "two ways"),
        ("multipart/form-data; boundary=x", b'--x\r\nContent-Disposition: form-data; name="a"\r\n\r\nb', 400, "short"),
        ("text/plain", b"{}", 415, "application/json"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_refused(idle, kind, body, status, words):
    response = idle.post("/v1/videos", content=body, headers={"Content-Type": kind})
    assert response.status_code == status
    assert words in response.json()["detail"] == response.json()["error"]["message"]


@pytest.mark.slow
def test_any_value_in_any_field_is_taken_or_refused_as_a_bad_request(idle):
    """The server has neither --media-dir nor --allow-host, and no text here could name a file or a host."""
    operation = idle.get("/openapi.json").json()["paths"]["/v1/videos"]["post"]
    names = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert names.keys() >= PLAIN.keys() | MEDIA.keys()
    texts = st.sampled_from(["", "1", "-1", "1e999", "nan", "[", "{}", "[[]]", "image", "1:1", "job:", data_uri(RED)])
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | texts
    keys = st.sampled_from(["name", "scale", "role", "type", "uri", "image_url", "short_edge", "aspect_ratio", "0"])
    values = st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=4
    )

    @given(values, st.lists(st.sampled_from(sorted(names)), min_size=3, max_size=3, unique=True))
    def check(value, chosen):
        for name in chosen:
            response = idle.post("/v1/videos", content=json.dumps({"prompt": "A fox.", name: value}))
            assert response.status_code in (200, 400), (name, response.text)

    check()


@given(st.binary(max_size=40), st.integers(3, 9))
def test_a_data_uri_decodes_alike_in_pieces_of_any_size(content, size):
    spellings = [f"data:,{quote_from_bytes(content)}", f"data:;base64,{quote(b64encode(content), safe='')}"]
    spellings += [
        f"data:image/png;base64,{digits.decode()}"
        for digits in (encodebytes(content), urlsafe_b64encode(content).rstrip(b"="))
    ]
    with mock.patch.object(intake, "_CHUNK_BYTES", size):
        assert [b"".join(intake._decode("a", uri)) for uri in spellings] == [content] * 4


def test_only_media_and_plain_options_are_for_a_request(idle, tmp_path):
    refused = set(option_names(*config.GENERATE_CONFIGS)) - PLAIN.keys() - MEDIA.keys() - {"model", "loras"}
    assert refused >= {"preview", "shots", "unpruned", "embd_dir", "force", "resume", "dry_run", "diffusion_model"}
    assert refused >= {"control_net", "upscaler", "taesd"}
    assert MEDIA.keys() >= {"guides", "continue_from", "soundtrack", "init_video", "mask", "from_clip"}
    for name in refused:
        assert "not for a request" in idle.refusal(**{name: str(tmp_path / "mine.webp")})
    assert not list(tmp_path.iterdir())


class Pair(NamedTuple):
    weight: float
    file: Path


@dataclass(frozen=True)
class Future:
    count: int | None = option(None, TEXT, "")
    log: Path | None = option(None, PATH, "")
    either: str | Path = option("", TEXT, "")
    pairs: tuple[Pair, ...] = option((), TEXT, "")
    anything: Any = option(None, TEXT, "")


def test_a_new_option_that_may_hold_a_path_is_refused_by_default():
    plain, media, _ = sort_options(Future)
    assert (list(plain), list(media)) == (["count"], [])
