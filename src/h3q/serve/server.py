"""Putting the server together. HTTP has a thread of its own, and jobs run on the caller's, which gets signals."""

import gc
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn
from PIL import Image

from h3q.config import AdapterConfig, ClipConfig, SamplingConfig
from h3q.console import ConsoleReporter
from h3q.errors import H3QError
from h3q.libraries import LIBRARY_LOCK, VAE_LIBRARY
from h3q.loading.hub_cache import cache_folder
from h3q.options import updated
from h3q.paths import user_path
from h3q.pipeline.pipeline import Pipeline
from h3q.serve.admission import Admission
from h3q.serve.app import create_app
from h3q.serve.job_queue import JobQueue
from h3q.serve.loras import LoraFolder
from h3q.serve.notices import NoticeCollector
from h3q.serve.refusals import PathHider
from h3q.serve.runner import Runner, SharedRunner
from h3q.serve.settings import CLIP_DEFAULTS, ServerSettings
from h3q.serve.store import JobStore
from h3q.serve.worker import Worker

_LIBRARIES = (
    VAE_LIBRARY,
    "transformers.models.qwen3_vl.modeling_qwen3_vl",
    "triton.language",
)
_SWITCH_SECONDS = 0.001  # the longest that the worker keeps the interpreter from a request; by default 0.005
_CLOSING_SECONDS = 3  # for requests that are under way when the server stops


class OpenServer(NamedTuple):
    """A server that is answering requests. Its jobs run once its worker does."""

    url: str
    worker: Worker
    is_answering: Callable[[], bool]


def serve(settings: ServerSettings, options: Mapping[str, Any], *, parallel: bool = False) -> None:
    """Serve until the process is stopped. ``options`` are ``Pipeline``'s, and the defaults for a clip."""
    for declaring in (ClipConfig, SamplingConfig):
        updated(declaring(), options)  # refuses a bad default now, rather than at every request
    options = {name: _absolute(name, value) for name, value in options.items()}
    fixed = {name: value for name, value in options.items() if name not in CLIP_DEFAULTS}
    pipeline = Pipeline(**fixed, parallel=parallel, progress=False)
    runner = SharedRunner(pipeline) if parallel else Runner(pipeline)
    if isinstance(runner, SharedRunner) and not runner.ranks.is_main:
        runner.follow()
        return

    console = ConsoleReporter()
    with open_server(settings, options, pipeline, runner, console, partial(prepare_process, pipeline)) as server:
        waiting = len(server.worker.queue)
        console.say(f"jobs are kept in {settings.data_dir.absolute()}" + (f", and {waiting} go on" if waiting else ""))
        console.say(f"serving on {server.url}")
        server.worker.run(server.is_answering)
    raise H3QError("the server has stopped answering. Start it again: its jobs wait.")


@contextmanager
def open_server(
    settings: ServerSettings,
    options: Mapping[str, Any],
    pipeline: Pipeline,
    runner: Runner,
    console: ConsoleReporter,
    prepare: Callable[[], None] = lambda: None,
) -> Iterator[OpenServer]:
    """Take the data folder and the port, call ``prepare``, and answer requests."""
    own_loras = updated(AdapterConfig(), options).loras
    lora_folder = LoraFolder(settings.lora_dir.absolute() if settings.lora_dir else None, own_loras)
    values = [*vars(settings).values(), *options.values(), *(lora.path for lora in own_loras), cache_folder()]
    hider = PathHider(value for value in values if isinstance(value, Path))
    notices = NoticeCollector()
    with closing(JobStore(settings)) as store, closing(_bound_socket(settings)) as listener, notices.installed():
        prepare()
        queue = JobQueue(store, settings.max_queue)
        app = create_app(queue, Admission(pipeline, settings, options, store, lora_folder, hider, notices))
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        with _answering(app, listener) as thread:
            try:
                yield OpenServer(url, Worker(queue, runner, lora_folder, hider, notices, console), thread.is_alive)
            finally:
                queue.is_closed = True


def prepare_process(pipeline: Pipeline) -> None:
    """Check the model's files, and make Python's threads give way to requests promptly."""
    _check_models(pipeline)
    _import_libraries()
    # Jobs collect garbage as they go, and no request is answered while that walks objects.
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)


def _import_libraries() -> None:
    """Import now what jobs would, so that the garbage collector can be told to pass over its many objects."""
    with LIBRARY_LOCK:
        for module in _LIBRARIES:
            with suppress(Exception):  # the job that needs a broken one says so
                import_module(module)


def _absolute(name: str, value: Any) -> Any:
    """Return an option with its paths absolute, which is how ``PathHider`` knows a path in a message."""
    if name == "loras":
        return [lora._replace(path=lora.path.absolute()) for lora in updated(AdapterConfig(), {name: value}).loras]
    if isinstance(value, Path) or (name == "model" and value and user_path(value).exists()):
        return user_path(value).absolute()
    return value


def _check_models(pipeline: Pipeline) -> None:
    """Refuse to start with files that could make neither a clip from text nor one from a reference."""
    small: dict[str, Any] = {"width": 32, "height": 32}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            pipeline.check("A test.", folder / "test.mp4", **small)
        except H3QError as error:
            Image.new("RGB", (32, 32)).save(folder / "test.png")
            try:
                pipeline.check("A test.", folder / "test.mp4", ref_images=[folder / "test.png"], **small)
            except H3QError:
                raise error from None


def _bound_socket(settings: ServerSettings) -> socket.socket:
    host = "127.0.0.1" if settings.host.lower() == "localhost" else settings.host  # whatever a hosts file says
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, settings.port), family=family)
    except (OSError, TypeError) as error:
        cause = (getattr(error, "strerror", None) or "it is no address").partition(" (while")[0]
        raise H3QError(f"{host}:{settings.port} can't be used: {cause}. Choose another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer's body waits 40 ms behind its head
    return listener


@contextmanager
def _answering(app: Any, listener: socket.socket) -> Iterator[threading.Thread]:
    """Answer requests on another thread, and yield that."""
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.005)
        yield thread
    finally:
        server.should_exit = True
        thread.join(2 * _CLOSING_SECONDS)
