"""A job's life, on a fake pipeline."""

import io
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import av
import pytest
from PIL import Image

from h3q import H3QError, Progress
from h3q.serve import timing
from h3q.serve.job import Job
from h3q.serve.settings import ServerSettings
from h3q.serve.store import JobStore
from h3q.serve.worker import MAX_STARTS_WITHOUT_PROGRESS
from support.servers import SMALL, FakePipeline, data_uri, png, serving, wait_for


def held(client, **fields):
    """Return a job that has stopped half way through its second step."""
    job = client.create("hold", **fields)
    wait_for(lambda: client.pipeline.blocks == 6)
    return client.when(job, lambda now: now["progress"] == int(90 * 1.5 / now["total_steps"]))


def job_folders(client):
    return sorted(path.name for path in client.data_dir.iterdir() if path.is_dir())


def test_status_progress_and_place_are_true(start):
    client = start()
    first = held(client)
    second, third = client.create(), client.create()
    assert (first["status"], first["phase"], first["progress"]) == ("in_progress", "denoising", 45)
    assert (first["completed_steps"], first["total_steps"], first["queue_position"]) == (1, 3, 0)
    assert [(job["status"], job["queue_position"]) for job in (second, third)] == [("queued", 1), ("queued", 2)]
    assert Image.open(io.BytesIO(client.get(first["preview_url"]).content)).size == (4, 2)
    assert client.get(f"/v1/videos/{first['id']}/content").status_code == 404

    client.delete(f"/v1/videos/{second['id']}")
    assert client.job(third)["queue_position"] == 1
    client.pipeline.release.set()
    done = client.ended(third)
    assert (done["status"], done["progress"], done["queue_position"], done["error"]) == ("completed", 100, None, None)
    assert (done["size"], done["seconds"], done["completed_steps"]) == ("64x32", "0.208333", 3)
    assert done["expires_at"] == done["completed_at"] + 168 * 3600
    assert len(client.pipeline.started) == 2


def test_a_clip_is_served_whole_in_ranges_and_as_a_thumbnail(start):
    client = start()
    job = client.ended(client.create(seed=5, n=2))
    assert [seed for _, seed, _ in client.pipeline.started] == [5, 6]
    whole = client.get(job["url"])
    assert whole.headers["content-type"] == "video/mp4"
    assert av.open(io.BytesIO(client.content(job, variant=1))).streams.video[0].frames == 12
    assert client.get(job["url"], headers={"Range": "bytes=4-7"}).content == whole.content[4:8] == b"ftyp"
    assert Image.open(io.BytesIO(client.content(job, variant="thumbnail"))).size == (64, 32)
    for variant in ("2", "latents", "../jobs.sqlite"):
        assert client.get(job["url"], params={"variant": variant}).status_code == 404
    assert sorted(path.name for path in client.data_dir.glob("*/out/*")) == ["clip-0.mp4", "clip-1.mp4"]


def test_delete_stops_a_job_within_a_block_and_removes_its_files(start):
    client = start()
    job = held(client, init_img=data_uri(png()))
    reply = client.delete(f"/v1/videos/{job['id']}").json()
    assert reply == {"id": job["id"], "object": "video.deleted", "deleted": True, "status": "deleted"}
    assert client.get(f"/v1/videos/{job['id']}").status_code == 404
    assert client.delete(f"/v1/videos/{job['id']}").status_code == 404
    wait_for(lambda: not job_folders(client))
    assert client.pipeline.blocks == 6
    assert client.ended(client.create())["status"] == "completed"


@pytest.mark.parametrize(
    ("prompt", "code", "words"),
    [
        ("fail", "generation_failed", "clip-0.mp4 was not written."),
        ("oom", "out_of_memory", "the server ran out of memory."),
        ("bug", "server_error", "h3q failed unexpectedly, with KeyError."),
    ],
)
def test_a_failed_job_says_why_without_paths_and_does_not_harm_the_next(start, prompt, code, words):
    client = start()
    bad, good = client.create(prompt), client.create()
    assert client.ended(good)["status"] == "completed"
    error = client.job(bad)["error"]
    assert error["code"] == code
    assert error["message"].startswith(words)
    assert "/" not in error["message"]
    response = client.post("/v1/videos/sync", json={"prompt": prompt, **SMALL})
    assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
    assert response.json()["error"]["code"] == code


def test_a_sync_client_that_hangs_up_cancels_its_job(start):
    client = start()
    body = b'{"prompt": "hold"}'
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(b"POST /v1/videos/sync HTTP/1.1\r\nHost: localhost\r\nContent-Length: 18\r\n\r\n" + body)
        wait_for(lambda: client.pipeline.blocks == 6)
    wait_for(lambda: not job_folders(client))
    assert (client.jobs(), client.pipeline.blocks) == ([], 6)


def test_the_list_pages_in_either_order_even_past_a_deleted_job(start):
    client = start(works=False)
    ids = [client.create()["id"] for _ in range(5)]
    assert [job["id"] for job in client.jobs()] == ids[::-1]
    page = client.get("/v1/videos", params={"limit": 2, "order": "asc"}).json()
    assert (page["first_id"], page["last_id"], page["has_more"]) == (ids[0], ids[1], True)
    client.delete(f"/v1/videos/{ids[1]}")
    page = client.get("/v1/videos", params={"limit": 3, "order": "asc", "after": ids[1]}).json()
    assert ([job["id"] for job in page["data"]], page["has_more"]) == (ids[2:], False)
    assert [job["id"] for job in client.jobs(after=ids[2])] == ids[:1]
    assert client.jobs(status="completed") == []
    assert client.get("/v1/videos", params={"limit": 101}).status_code == 400


def test_a_full_queue_refuses_exactly_the_rest(start):
    client = start(max_queue=3, works=False)
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: client.ask(), range(8)))
    assert sorted(response.status_code for response in responses) == [200] * 3 + [429] * 5
    assert all("retry-after" in response.headers for response in responses if response.status_code == 429)
    client.delete(f"/v1/videos/{client.jobs()[0]['id']}")
    assert client.ask().status_code == 200


def test_results_expire_by_age(start):
    client = start(keep_hours=0.3 / 3600)
    job = client.ended(client.create())
    wait_for(lambda: not job_folders(client))
    assert time.time() >= job["expires_at"]
    assert (client.get(job["url"]).status_code, client.jobs()) == (404, [])


def test_the_oldest_results_go_once_all_take_too_much(start):
    client = start(keep_size=250_000 / 2**30)
    padded = [data_uri(png() + bytes(size)) for size in (100_000, 100_000, 100_000, 400_000)]
    ids = [client.ended(client.create(init_img=image))["id"] for image in padded[:3]]
    wait_for(lambda: job_folders(client) == ids[1:])
    largest = client.ended(client.create(init_img=padded[3]))  # over the limit alone, but it can still be fetched
    wait_for(lambda: job_folders(client) == [largest["id"]])
    assert client.content(largest)


def test_a_restart_keeps_jobs_in_order_and_clears_only_its_own_rubbish(tmp_path):
    with serving(FakePipeline(), tmp_path, works=False) as client:
        jobs = [client.create(f"Fox {i}.", seed=-1) for i in range(3)]
        with pytest.raises(H3QError, match="another server is using"), serving(FakePipeline(), tmp_path):
            pass
    for name in (f"incoming_{'0' * 26}", f"video_{'0' * 26}", "video_holiday"):
        (tmp_path / name).mkdir()
    with serving(FakePipeline(), tmp_path) as client:
        client.ended(jobs[-1])
        assert client.pipeline.started == [(job["prompt"], job["seeds"][0], 1) for job in jobs]
        assert job_folders(client) == [*(job["id"] for job in jobs), "video_holiday"]


def test_a_job_that_keeps_killing_the_server_is_given_up(tmp_path):
    with serving(FakePipeline(), tmp_path, works=False) as client:
        deadly, noted, good = client.create(), client.create(), client.create("Good.")
    store = JobStore(ServerSettings(data_dir=tmp_path))
    store.update(Job(**vars(store.get(deadly["id"])) | {"starts_without_progress": MAX_STARTS_WITHOUT_PROGRESS}))
    store.folder(noted["id"]).failure_note.write_text("out_of_memory\ncuda:1 ran out of memory.")
    store.close()
    with serving(FakePipeline(), tmp_path) as client:
        client.ended(good)
        assert "the server died 10 times" in client.job(deadly)["error"]["message"]
        assert client.job(noted)["error"] == {"code": "out_of_memory", "message": "cuda:1 ran out of memory."}
        assert [prompt for prompt, _, _ in client.pipeline.started] == ["Good."]


def test_a_folder_that_holds_no_database_is_refused(tmp_path):
    (tmp_path / "jobs.sqlite").write_text("These are not the bytes of a database. " * 10)
    with pytest.raises(H3QError, match="can't be opened"):
        JobStore(ServerSettings(data_dir=tmp_path))


def test_time_left_adds_up_along_the_queue(start):
    client = start(FakePipeline(block_seconds=0.005))
    assert held(client, num_inference_steps=12)["eta_seconds"] >= 0.2  # 42 blocks of at least 5 ms
    assert client.create()["eta_seconds"] is None  # no whole clip has been timed
    client.pipeline.release.set()
    wait_for(lambda: not client.jobs(status=["queued", "in_progress"]))
    client.pipeline.release.clear()
    jobs = [client.create("hold", num_inference_steps=100) for _ in range(3)]
    client.when(jobs[0], lambda now: now["completed_steps"] == 1)
    first, second, third = (job["eta_seconds"] for job in client.jobs(status=["queued", "in_progress"], order="asc"))
    assert min(first, second - first) >= 1.9
    assert third - second == pytest.approx(second - first, abs=0.21)
    for job in reversed(jobs):
        client.delete(f"/v1/videos/{job['id']}")


def test_time_left_follows_the_measured_pace(monkeypatch):
    """The first block compiles for 60 s, each other takes 1 s, and decoding takes 8 s."""
    now = time.monotonic()
    monkeypatch.setattr(timing.time, "monotonic", lambda: now)
    job = Job("A fox.", {}, {}, [1], "mp4", "h3", "lossless", 64, 64, 5, steps=10, tokens=20_000, notes=[])
    progress = timing.ClipProgress()
    for block in range(41):
        now += 60 if block == 1 else 1
        progress.follow(Progress("denoising", block / 4, 10))
        if block < 2:
            assert progress.seconds_left(job, None) is None
        else:
            assert progress.seconds_left(job, None) == pytest.approx(40 - block)
    for block in range(1, 9):
        now += 1
        progress.follow(Progress("decoding", block, 8))

    paces = timing.PaceHistory()
    paces.record(job, progress)
    assert paces.seconds_for(Job(**vars(job) | {"seeds": [1, 2], "steps": 5})) == pytest.approx(2 * (20 + 8))
    # Twice the tokens: the linears' half of a step doubles, and attention's half quadruples.
    assert paces.seconds_for(Job(**vars(job) | {"tokens": 40_000, "width": 128})) == pytest.approx(40 * 3 + 16)


def test_time_left_and_progress_allow_for_the_larger_steps_after_upscaling(monkeypatch):
    """Eight small steps take 1 s each and upscaling 4 s. Two large ones should take 10 s each, but take 12."""
    now = time.monotonic()
    monkeypatch.setattr(timing.time, "monotonic", lambda: now)
    passes = {"steps": 10, "tokens": 80_000, "first_pass_steps": 8, "first_pass_tokens": 20_000}
    job = Job("A fox.", {}, {}, [1], "mp4", "h3", "lossless", 64, 64, 5, notes=[], **passes)
    progress = timing.ClipProgress(0, 8)

    def advance(stage, total, seconds, *places):
        nonlocal now
        for done in places:
            now += seconds
            progress.follow(Progress(stage, done, total))

    advance("denoising", 10, 1, *range(5))
    assert progress.seconds_left(job, None) == pytest.approx(4 + 2 * 10)
    advance("denoising", 10, 1, *range(5, 9))
    assert timing.percent_done(job, progress) == int(90 * 8 / 28)
    advance("upscaling", 4, 1, *range(5))
    advance("denoising", 10, 3, 8, 8.25, 8.5, 8.75, 9)
    assert progress.seconds_left(job, None) == pytest.approx(12)

    paces = timing.PaceHistory()
    paces.record(job, progress)
    assert paces.seconds_for(job) == pytest.approx(8 + 4 + 2 * 12)
    assert timing.ClipProgress(0, 8).seconds_left(job, paces.expected(job)) == pytest.approx(8 + 4 + 2 * 12)
    plain = Job(**vars(job) | {"first_pass_steps": 0, "first_pass_tokens": 0})
    assert paces.seconds_for(plain) == pytest.approx(10 * 12)
