"""The server on the real pipeline: real clients, real media, and the same bytes as ``Pipeline.generate``."""

import gc
import json
import subprocess
import warnings
from contextlib import closing

import av
import numpy as np
import openai
import pytest
import torch
from safetensors.torch import save_file

import h3q
from h3q.demo.family import write_upscaler
from h3q.media.video import load_video
from h3q.serve.clips import skip_start_
from h3q.serve.settings import ServerSettings
from h3q.serve.store import JobStore
from support.media_files import write_media
from support.runs import SMALL, comment_of, stop_after, write_lora
from support.servers import data_uri, media_host, png, serving

pytestmark = pytest.mark.slow

# What MiniMax's script for text does, with a loop where it asks for the status once.
SCRIPT = """
set -euo pipefail
call() { curl --noproxy '*' --fail-with-body --silent --show-error "$@"; }
id=$(call "$1/v1/videos" --header 'Content-Type: application/json' --data-binary "$2" | jq -er .id)
for _ in $(seq 600); do
  case $(call "$1/v1/videos/$id" | jq -r .status) in queued | in_progress) sleep 0.1 ;; *) break ;; esac
done
call "$1/v1/videos/$id/content" --output "$3"
"""


@pytest.fixture(scope="module")
def client(pipeline, tmp_path_factory):
    loras = tmp_path_factory.mktemp("loras")
    with serving(pipeline, tmp_path_factory.mktemp("my jobs"), lora_dir=loras) as client:
        client.lora = write_lora(loras / "ink.safetensors")
        yield client


@pytest.fixture
def generated(pipeline, tmp_path):
    """Return the bytes that the API gives for some options."""
    return lambda **options: pipeline.generate("A fox.", tmp_path / "own.mp4", force=True, **options).path.read_bytes()


def test_minimaxs_script(client, generated, tmp_path):
    target = {"short_edge": 32, "aspect_ratio": "16:9", "duration_seconds": 0.2}
    request = json.dumps({"task": "t2va", "prompt": "A fox.", "conditions": [], "target": target, "seed": 0})
    subprocess.run(["bash", "-c", SCRIPT, "script", client.url, request, tmp_path / "t2va.mp4"], check=True)
    assert (tmp_path / "t2va.mp4").read_bytes() == generated(width=64, height=32, video_frames=5, seed=0)


def test_the_openai_sdk(client, generated):
    http = openai.DefaultHttpxClient(trust_env=False)
    with (
        warnings.catch_warnings(action="ignore"),
        openai.OpenAI(base_url=f"{client.url}/v1", api_key="-", http_client=http) as sdk,
    ):
        more = {"num_inference_steps": 3, "seed": 9, "lora": {"name": "ink", "scale": 0.5}}
        video = sdk.videos.create_and_poll(
            prompt="A fox.", size="64x32", seconds="0.2", extra_body=more, poll_interval_ms=50
        )
        assert (video.status, video.progress, video.size) == ("completed", 100, "64x32")
        assert sdk.videos.download_content(video.id).content == generated(**SMALL, seed=9, loras=[(client.lora, 0.5)])

        other = sdk.videos.create(prompt="A hen.", size="32x32", seconds="0.2", input_reference=("a.png", png()))
        assert [each.id for each in sdk.videos.list(limit=1)][:2] == [other.id, video.id]
        assert sdk.videos.delete(other.id).deleted
        with pytest.raises(openai.NotFoundError):
            sdk.videos.retrieve(other.id)
        with pytest.raises(openai.BadRequestError, match="WIDTHxHEIGHT"):
            sdk.videos.create(prompt="A fox.", size="large")
        assert [model.id for model in sdk.models.list()] == ["MiniMaxAI/MiniMax-H3"]


def test_multipart_by_curl(client, generated, tmp_path):
    (tmp_path / "input-1").write_bytes(png())  # a clip records its inputs' names, and this is the server's
    extra = json.dumps({"task": "fl2va", "duration": 0.2, "audio_flow_shift": 2.0})
    fields = ["prompt=A fox.", "width=64", "height=32", "fps=24", "num_inference_steps=3", f"extra_params={extra}"]
    fields += ["input_reference=@input-1;type=image/png"]
    command = ["curl", "--noproxy", "*", "-sSf", "-D", "-", "-o", "a.mp4", f"{client.url}/v1/videos/sync"]
    command += [part for field in fields for part in ("-F", field)]
    headers = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "x-request-id: video_" in headers.lower()
    assert (tmp_path / "a.mp4").read_bytes() == generated(**SMALL, init_img=tmp_path / "input-1", audio_shift=2)


def test_a_clip_is_continued_and_repeated_from_its_own_files(client, generated, tmp_path):
    first = client.ended(client.create(num_frames=22, num_inference_steps=1, seed=3, keep_latents=True))
    again = client.post("/v1/videos/sync", json={"from_clip": f"job:{first['id']}"})
    assert again.content == client.content(first)

    for variant in ("video", "latents"):
        source = tmp_path / "input-1"
        source.write_bytes(client.content(first, variant=variant))
        options = {"video_frames": 22, "overlap": 5, "steps": 1}
        request = {"prompt": "A fox.", "continue_from": f"job:{first['id']}/{variant}", **options}
        job = client.ended(client.post("/v1/videos", json=request).json())
        assert (job["size"], job["seconds"]) == ("64x32", "1.625")
        assert client.content(job) == generated(continue_from=source, **options)


def test_a_long_clip_counts_the_steps_of_all_its_windows(client):
    job = client.create(num_frames=39, window=22, overlap=5, num_inference_steps=2, output_format="mkv")
    assert (job["total_steps"], job["seconds"]) == (4, "1.625")
    job = client.ended(job)
    assert (job["status"], job["completed_steps"]) == ("completed", 4)
    assert client.get(job["url"]).headers["content-type"] == "video/x-matroska"


def test_a_few_step_model_takes_one_more_step_with_upscale_or_a_strength(model_folder, omniref, tmp_path):
    upscaler = write_upscaler(tmp_path / "upscaler.safetensors")
    pipeline = h3q.Pipeline(model_folder, diffusion_model=omniref, upscaler=upscaler, device="cpu")
    video = data_uri(write_media(tmp_path / "a.mkv", seconds=0.25).read_bytes())
    with serving(pipeline, tmp_path / "data", works=False) as client:
        assert client.create(num_inference_steps=9, init_video=video, strength=0.5)["total_steps"] == 4
        job = client.create(num_inference_steps=9, upscale=2)
    with closing(JobStore(ServerSettings(data_dir=tmp_path / "data"))) as store:
        job = store.get(job["id"])
    assert (job.first_pass_steps, job.steps) == (8, 8 + 1)
    assert (job.first_pass_tokens, job.tokens) == (2 * 2 + 16, 2 * 8 + 16)


def test_the_pipelines_refusals_and_notices_name_the_clients_files(client):
    files = {"prompt": (None, "A fox."), "size": (None, "64x32"), "init_img": ("cat.png", b"not a picture")}
    assert client.post("/v1/videos", files=files).json()["detail"].startswith("init_img (cat.png) can't be read")
    assert "tokens; the limit" in client.refusal(size="8192x8192", num_frames=124)
    assert "not text" in client.post("/v1/videos", content=b'{"prompt": "\\ud800"}').json()["detail"]
    job = client.ended(client.create(init_img=data_uri(png(size=(32, 32))), num_inference_steps=1))
    [note] = [note for note in job["notes"] if "stretched" in note]
    assert note.startswith("init_img ")


@pytest.mark.parametrize("field", ["ref_videos", "input_reference", "continue_from", "soundtrack", "from_clip"])
def test_an_uploaded_playlist_opens_nothing_else(client, tmp_path, field):
    """Each playlist would play, and so be accepted, if its one entry were opened."""
    segment = write_media(tmp_path / "mine.ts", layout=None)
    with media_host({"/mine.ts": segment.read_bytes()}) as host:
        for entry in (f"{host.url}/mine.ts", segment.as_uri(), segment):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{entry}\n#EXT-X-ENDLIST\n"
            for name, text in {"a.m3u8": hls, "a.ffconcat": f"ffconcat version 1.0\nfile '{entry}'\n"}.items():
                files = {"prompt": (None, "A fox."), field: (name, text.encode())}
                assert client.post("/v1/videos", files=files).status_code == 400
        assert not host.asked


def test_an_uploaded_playlist_cannot_reach_a_file_beside_it(client, tmp_path):
    video = write_media(tmp_path / "a.mov").read_bytes()
    playlist = b"ffconcat version 1.0\nfile input-1\n"
    assert "can't be read" in client.refusal(ref_videos=[data_uri(video), data_uri(playlist)])


def test_a_prompt_and_a_clips_comment_name_no_file(client, tmp_path):
    save_file({"qwen3vl_32b": torch.ones(2, 32)}, tmp_path / "mine.safetensors")
    job = client.create(f"A fox. embedding:{tmp_path / 'mine'}", num_inference_steps=1)
    assert any("was not found" in note for note in job["notes"])

    job = client.ended(client.create(num_inference_steps=1))
    (tmp_path / "a.mp4").write_bytes(client.content(job))
    (tmp_path / "mine.png").write_bytes(png())
    paths = {"init_img": "mine.png", "preview": "written.webp", "output": "written.mp4", "unpruned": "mine.png"}
    paths = {name: str(tmp_path / file) for name, file in paths.items()}
    comment = comment_of(tmp_path / "a.mp4") | paths
    comment["options"] |= paths
    with av.open(tmp_path / "a.mp4") as source, av.open(tmp_path / "b.mp4", "w") as target:
        target.metadata["comment"] = json.dumps(comment)
        track = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = track
                target.mux(packet)
    again = client.post("/v1/videos/sync", json={"from_clip": data_uri((tmp_path / "b.mp4").read_bytes())})
    assert again.content == client.content(job)
    assert not list(tmp_path.glob("written*"))


def test_a_job_leaves_no_media_buffers_for_the_garbage_collector(client):
    gc.collect(1)
    gc.disable()  # the command makes it rare
    try:
        client.ended(client.create(num_inference_steps=1))
        assert not [each for each in gc.get_objects(0) if type(each) is av.filter.Graph]
    finally:
        gc.enable()


def test_saved_steps_that_no_longer_fit_are_made_again(pipeline, generated, tmp_path):
    with serving(pipeline, tmp_path / "data", works=False) as client:
        job = client.create()
    stop_after(1, pipeline.stream("Another.", tmp_path / "data" / job["id"] / "out" / "clip-0.mp4", **SMALL))
    with serving(pipeline, tmp_path / "data") as client:
        assert "started again" in " ".join(client.ended(job)["notes"])
        assert client.content(job) == generated(**SMALL)


def test_a_clip_that_was_written_but_not_recorded_is_not_denoised_again(pipeline, tmp_path):
    with serving(pipeline, tmp_path, works=False) as client:
        job = client.create()
    clip = pipeline.generate("A fox.", tmp_path / job["id"] / "out" / "clip-0.mp4", keep_latents=True, **SMALL)
    written = clip.path.read_bytes()
    with serving(pipeline, tmp_path) as client:
        assert "denoising" not in client.ended(job)["stage_durations"]
        assert client.content(job) == written


@pytest.mark.parametrize("rotation", [0, 90])
def test_start_time_seconds_skips_exactly_that_much(tmp_path, rotation):
    path = write_media(tmp_path / "a.mov", seconds=4, rotation=rotation)
    whole = load_video(path, lambda width, height: (round(width), round(height)))
    with pytest.raises(h3q.H3QError, match="ends before"):
        skip_start_(path, 4.5)
    skip_start_(path, 1.25)
    rest = load_video(path, lambda width, height: (round(width), round(height)))
    assert np.array_equal(rest.frames, whole.frames[30:])
    assert torch.equal(rest.audio, whole.audio[:, 40_000:])
