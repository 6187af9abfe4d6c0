"""What the server keeps out. Were a guard broken, a test could reach only its own mock or its own temporary file."""

import socket
from pathlib import Path

import pytest

from h3q import H3QError
from h3q.option_types import LoraFile
from h3q.serve.refusals import PathHider
from h3q.serve.settings import ServerSettings
from support.servers import Client, data_uri, media_host, png

RED = png()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "other.test@localhost"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8001"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_only_this_machines_names_and_the_servers_own_page_get_in(idle, headers, status):
    before = len(idle.pipeline.checked)
    assert idle.get("/v1/videos?limit=1", headers=headers).status_code == status
    assert idle.post("/v1/videos", data={"prompt": "A fox."}, headers=headers).status_code == status
    assert len(idle.pipeline.checked) - before == (status == 200)


def test_a_link_may_open_the_page_but_no_site_may_frame_it(idle):
    response = idle.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert response.status_code == 200
    assert "frame-ancestors 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "0.0.0.0"}, "--api-key"),
        ({"host": "::"}, "--api-key"),
        ({"host": ""}, "--api-key"),
        ({"api_key": ""}, "ASCII"),
        ({"allowed_hosts": ("http://localhost/",)}, "--allow-host"),
        ({"keep_hours": float("nan")}, "positive"),
        ({"media_dir": Path(__file__)}, "not a folder"),
    ],
)
def test_unsafe_or_meaningless_settings_are_refused(settings, words):
    with pytest.raises(H3QError, match=words):
        ServerSettings(**settings)


def test_with_a_key_only_a_jobs_own_url_works_without_it(start):
    client = start(api_key="sesame")
    job, other = client.ended(client.create()), client.ended(client.create())
    assert client.get("/v1/models", headers={"Host": "gpu.test"}).status_code == 200
    token = job["url"].partition("?")[2]
    for key in (None, "sesam"):
        with Client(client.url, key) as stranger:
            assert stranger.ask().status_code == 401
            assert stranger.get(job["url"]).content == client.content(job)
            for path in ("/v1/videos", "/v1/models", f"/v1/videos/{job['id']}", f"/v1/videos/{other['id']}/content"):
                assert stranger.get(f"{path}?{token}").status_code == 401
            assert stranger.get(f"/v1/videos/{job['id']}/content?token=").status_code == 401
            assert stranger.delete(f"/v1/videos/{job['id']}?{token}").status_code == 401
            assert [stranger.get(path).status_code for path in ("/", "/health", "/docs")] == [200] * 3


def test_a_local_file_is_read_only_inside_the_media_folder(start, idle, tmp_path):
    media = tmp_path / "media"
    media.mkdir()
    inside, outside = media / "a b.png", tmp_path / "media-not.png"
    inside.write_bytes(RED)
    outside.write_bytes(RED)
    (media / "link.png").symlink_to(outside)
    assert "no --media-dir" in idle.refusal(init_img=str(inside))

    client = start(media_dir=media, works=False)
    for uri in ("a b.png", str(inside), inside.as_uri()):
        client.create(init_img=uri)
        assert client.pipeline.checked[-1]["init_img"] == RED
    escapes = [str(outside), outside.as_uri(), "../media-not.png", f"{media.as_uri()}/%2e%2e/media-not.png", "link.png"]
    for uri in (*escapes, "absent.png", ".", "a\0b", "x" * 5000):
        for fields in ({"init_img": uri}, {"guides": [[0, uri]]}, {"from_clip": uri}, {"input_reference": uri}):
            message = client.refusal(**fields)
            assert "not a file inside" in message
            assert tmp_path.name not in message


def test_a_job_uri_reaches_only_that_jobs_media(start):
    client = start()
    job = client.ended(client.create())
    client.create(continue_from=f"job:{job['id']}")
    assert client.pipeline.checked[-1]["continue_from"] == client.content(job)
    for uri in (f"job:{job['id']}/../jobs.sqlite", "job:../jobs.sqlite", f"job:{job['id']}/out/clip-0.mp4"):
        assert "no " in client.refusal(continue_from=uri)


def test_an_uploads_name_is_only_a_label(idle, tmp_path):
    files = {"prompt": (None, "A fox."), "init_img": (str(tmp_path / "mine.png"), RED)}
    job = idle.post("/v1/videos", files=files).json()
    assert [path.name for path in (idle.data_dir / job["id"]).iterdir()] == ["input-1"]
    assert not list(tmp_path.iterdir())


def test_media_is_fetched_only_from_allowed_hosts_at_every_redirect(start, idle, tmp_path):
    (tmp_path / "mine.png").write_bytes(RED)

    def cut_short(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n" + RED)

    with media_host({"/a.png": RED}) as other:
        routes = {"/%C3%A9%20a.png": RED, "/hop": "/é a.png".replace("é", "%C3%A9"), "/loop": "/loop"}
        routes |= {"/out": f"{other.url}/a.png", "/twice": "/out", "/file": (tmp_path / "mine.png").as_uri()}
        with media_host(routes | {"/big": bytes(2**21), "/short": cut_short}) as allowed:
            assert "--allow-host" in idle.refusal(init_img=f"{allowed.url}/hop")
            assert not allowed.asked

            client = start(allowed_hosts=(allowed.address,), max_request=1, works=False)
            for path in ("/é a.png", "/hop"):
                client.create(init_img=allowed.url + path)
                assert client.pipeline.checked[-1]["init_img"] == RED
            for url, words in {
                f"{other.url}/a.png": "--allow-host",
                f"http://{allowed.address}@{other.address}/a.png": "plain http(s)",
                f"{other.url}#@{allowed.address}/": "--allow-host",
                f"{allowed.url}/out": "--allow-host",
                f"{allowed.url}/twice": "--allow-host",
                f"{allowed.url}/file": "plain http(s)",
                f"{allowed.url}/loop": "more than 5 times",
                f"{allowed.url}/absent": "answers 404",
                f"{allowed.url}/short": "cut short",
            }.items():
                assert words in client.refusal(init_img=url)
            assert "1 MiB" in client.refusal(init_img=f"{allowed.url}/big", status=413)
        assert not other.asked


def test_a_host_without_a_port_allows_each_of_its_ports_and_no_other_name(start):
    with media_host({"/a.png": RED}) as host:
        client = start(allowed_hosts=("127.0.0.1",), works=False)
        client.create(init_img=f"{host.url}/a.png")
        assert "--allow-host" in client.refusal(init_img=f"{host.url}/a.png".replace("127.0.0.1", "localhost"))
        assert len(host.asked) == 1


def test_loras_are_found_only_by_name_and_join_the_servers_own(start, idle, tmp_path):
    lora_folder = tmp_path / "loras"
    (lora_folder / "styles").mkdir(parents=True)
    ink, outside = lora_folder / "styles" / "ink.v2.safetensors", tmp_path / "outside.safetensors"
    ink.touch()
    outside.touch()
    assert "no --lora-dir" in idle.refusal(lora={"path": str(ink)})

    client = start(lora_dir=lora_folder, options={"loras": [outside]}, works=False)
    assert client.get("/v1/models").json()["data"][0]["loras"] == ["styles/ink.v2"]
    for lora in (
        "styles/ink.v2:0.5",
        ["styles/ink.v2.safetensors:0.5"],
        {"name": "styles/ink.v2", "scale": 0.5},
        {"name": "any", "path": str(ink), "scale": "0.5"},
    ):
        client.create(lora=lora)
        assert client.pipeline.checked[-1]["loras"] == [LoraFile(outside), LoraFile(ink, 0.5)]
    for lora in ("../outside", str(outside), {"name": "styles/ink.v2", "path": str(outside)}, "styles"):
        assert "no LoRA named" in client.refusal(lora=lora)


def test_a_large_body_is_refused_before_it_is_sent_or_as_soon_as_it_shows(start):
    client = start(max_request=0.1)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=10) as connection:
        connection.sendall(b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert client.post("/v1/videos", content=iter([bytes(2**16)] * 4)).status_code == 413
    assert client.ask(init_img=data_uri(RED + bytes(70_000))).status_code == 200


def test_a_body_that_stalls_gives_up_its_place(start, monkeypatch):
    monkeypatch.setattr("h3q.serve.body._IDLE_SECONDS", 0.2)
    client = start(max_queue=1)
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=10) as connection:
        connection.sendall(b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
    monkeypatch.undo()
    assert client.ask().status_code == 200


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("/srv/my models/h3/a.sft is damaged.", "a.sft is damaged."),
        ("'/srv/my models/b.sft' and (/opt/x/c.sft), ~/d/e", "'b.sft' and (c.sft), e"),
        (r"C:\Users\me\a.sft or \\nas\share\b.sft", "a.sft or b.sft"),
        (
            "/jobs/input-1 and /jobs/input-12 are 1/16 too long; see </d>.",
            "one and twelve are 1/16 too long; see </d>.",
        ),
    ],
)
def test_messages_lose_their_paths(message, shown):
    labels = {Path("/jobs/input-1"): "one", Path("/jobs/input-12"): "twelve"}
    assert PathHider([Path("/srv/my models/h3")]).hide(message, labels) == shown
