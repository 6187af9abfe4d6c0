"""Transfers into the hub's cache: resuming, cancelling, checking and sharing."""

import random
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from h3q.errors import H3QError
from h3q.loading import download
from h3q.loading.download import download_files
from h3q.loading.hub_cache import HubFile
from support.mock_hub import etag, serving_hub

REPO, OLD, NEW, NAME = "owner/h3", "a" * 40, "b" * 40, "vae/w.safetensors"
DATA = random.Random(0).randbytes(600_000)
FILE = HubFile(REPO, OLD, NAME, len(DATA), etag(NAME, DATA))


class CancelledError(Exception):
    pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0, 0))
    with serving_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.publish(REPO, OLD, {NAME: DATA})
        hub.publish(REPO, NEW, {NAME: DATA})
        yield hub


def fetch(file=FILE):
    progress = []
    download_files([file], lambda done, total: progress.append((done, total, threading.current_thread())))
    return progress


def cancel_early():
    def cancel(done, total):
        if done:
            raise CancelledError

    with pytest.raises(CancelledError):
        download_files([FILE], cancel)
    kept = FILE.partial.stat().st_size
    assert 0 < kept < len(DATA)
    return kept


def test_huggingface_hub_finds_what_was_fetched_and_nothing_is_printed(hub, capfd):
    progress = fetch()
    cached = huggingface_hub.hf_hub_download(REPO, NAME, revision=OLD, local_files_only=True)
    assert Path(cached).read_bytes() == DATA
    done = [step[0] for step in progress]
    assert done == sorted(done)
    assert len(set(done)) > 2
    assert done[-1] == len(DATA)
    assert {step[1:] for step in progress} == {(len(DATA), threading.current_thread())}
    assert capfd.readouterr() == ("", "")


def test_a_cancelled_download_resumes_at_its_last_byte(hub):
    kept = cancel_early()
    assert not FILE.path.exists()
    assert FILE.bytes_left() == len(DATA) - kept
    assert fetch()[-1][:2] == (len(DATA) - kept,) * 2
    assert hub.sent[-1] == (NAME, kept, len(DATA) - kept)
    assert FILE.path.read_bytes() == DATA


def test_a_server_without_ranges_starts_the_file_again(hub):
    cancel_early()
    hub.ignore_ranges = True
    fetch()
    assert FILE.path.read_bytes() == DATA


def test_dropped_connections_are_retried_while_bytes_arrive(hub):
    hub.drop_after = 100_000
    fetch()
    assert [offset for _, offset, _ in hub.sent] == list(range(0, len(DATA), 100_000))
    assert FILE.path.read_bytes() == DATA


@pytest.mark.parametrize(("drop_after", "ignore_ranges"), [(0, False), (1000, True)])
def test_a_transfer_that_gets_nowhere_gives_up(hub, drop_after, ignore_ranges):
    hub.drop_after, hub.ignore_ranges = drop_after, ignore_ranges
    with pytest.raises(H3QError, match="couldn't be fetched"):
        fetch()


def test_a_damaged_file_never_enters_the_cache(hub):
    hub.damage = True
    with pytest.raises(H3QError, match="arrived damaged"):
        fetch()
    assert not any(path.exists() for path in (FILE.path, FILE.blob, FILE.partial))


def test_free_space_need_only_hold_what_is_left(hub, monkeypatch):
    left = len(DATA) - cancel_early()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=left - 1))
    with pytest.raises(H3QError, match="has only"):
        fetch()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=left))
    fetch()
    assert FILE.path.read_bytes() == DATA


@pytest.mark.parametrize("links", [True, False])
def test_another_commit_reuses_the_content(hub, monkeypatch, links):
    def refuse(*args):
        raise OSError("a required privilege is not held")

    if not links:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    fetch()
    assert FILE.blob.exists() == links  # without links there is still only one copy
    hub.sent.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    newer = HubFile(REPO, NEW, NAME, len(DATA))
    fetch(newer)
    assert (newer.path.read_bytes(), hub.sent) == (DATA, [])


def test_two_downloads_at_once_fetch_the_file_once(hub):
    threads = [threading.Thread(target=fetch) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (FILE.path.read_bytes(), len(hub.sent)) == (DATA, 1)
