from contextlib import ExitStack

import pytest

import h3q

for package in ("fastapi", "uvicorn", "httpx2"):
    pytest.importorskip(package, reason="the server's tests need the dev install")

from support.servers import FakePipeline, serving  # noqa: E402


@pytest.fixture(autouse=True, scope="module")
def _quick_to_stop():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("h3q.serve.worker._IDLE_SECONDS", 0.02)
        yield


@pytest.fixture
def start(tmp_path):
    """Start a server on a fake pipeline, with some settings."""
    with ExitStack() as servers:

        def start(pipeline=None, **settings):
            return servers.enter_context(serving(pipeline or FakePipeline(), tmp_path / "the data", **settings))

        yield start


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    """A server on a fake pipeline whose jobs only wait, for seeing what a request becomes."""
    with serving(FakePipeline(), tmp_path_factory.mktemp("idle"), works=False, max_queue=10_000) as client:
        yield client


@pytest.fixture(scope="session")
def pipeline(model_folder):
    return h3q.Pipeline(model_folder, device="cpu", progress=False)
