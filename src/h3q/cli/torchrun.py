"""Running as one of torchrun's processes: joining the others, and stopping together if any one fails.

NCCL would wait for a dead rank until its timeout, so rank 0 and each other rank also listen to one another over gloo,
which notices a closed connection at once. Each sends the other one message: that it has finished, or why it hasn't.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from h3q.errors import H3QError, printable

_MESSAGE_BYTES = 2048
_GRACE_SECONDS = 10  # for unwinding, which removes unfinished outputs
_PATIENCE = timedelta(hours=2)  # for a rank that is slow to download or load, or whose machine has vanished


@contextmanager
def joined(device: str | None) -> Iterator[str]:
    """Yields this rank's device."""
    on_gpu = torch.cuda.is_available() and (device or "cuda").startswith("cuda")
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu and dist.is_nccl_available() else "gloo", timeout=_PATIENCE)
    logging.getLogger("h3q").setLevel(logging.ERROR if dist.get_rank() else logging.NOTSET)
    watch = _Watch()
    try:
        yield _own_gpu(device) if on_gpu else device or "cpu"
        watch.finish()
    except H3QError as error:
        watch.fail(str(error))
    except (KeyboardInterrupt, SystemExit):
        watch.fail("it was stopped.", wait=True)
    except Exception as error:
        watch.fail(f"{type(error).__name__}: {error}".splitlines()[0], wait=True)
    dist.destroy_process_group()


def _own_gpu(asked: str | None) -> str:
    local, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if asked not in (None, "cuda") or local >= count:
        raise H3QError(
            f"each rank takes a GPU of its own, and this machine shows {count}. "
            "Leave out --device, start no more ranks than that, and choose GPUs with CUDA_VISIBLE_DEVICES."
        )
    torch.cuda.set_device(local)
    return f"cuda:{local}"


class _Watch:
    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=30))
        self._rank = dist.get_rank()
        self._peers = [0] if self._rank else list(range(1, dist.get_world_size()))
        self._untold, self._lock, self._stopping = list(self._peers), threading.Lock(), threading.Event()
        self._listeners = [threading.Thread(target=self._listen, args=(peer,), daemon=True) for peer in self._peers]
        for listener in self._listeners:
            listener.start()

    def finish(self) -> None:
        self._tell("")
        for listener in self._listeners:
            listener.join()

    def fail(self, cause: str, *, wait: bool = False) -> NoReturn:
        """With ``wait``, the cause may only be an echo of another rank's failure, which is about to be heard."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not self._stopping.wait(2 if wait else 0):
            if self._rank:  # rank 0 prints it, and torchrun would stop rank 0 as soon as this one had gone
                self._tell(f"rank {self._rank}: {cause}")
                self._stopping.wait(_GRACE_SECONDS)
            self._stop(cause, say=True)
        with self._lock:  # until the message is out
            os._exit(1)

    def _listen(self, peer: int) -> None:
        message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8)
        try:
            dist.recv(message, peer, self._group)
            cause, say = bytes(message.tolist()).rstrip(b"\0").decode(errors="replace"), peer != 0
        except RuntimeError:
            cause, say = f"rank {peer} died or lost its connection. Repeat the command with --resume.", True
        if cause and self._stop(cause, say=say or int(os.environ.get("GROUP_RANK", 0)) > 0):
            signal.raise_signal(signal.SIGTERM)
            threading.Event().wait(_GRACE_SECONDS)
            os._exit(1)

    def _stop(self, cause: str, *, say: bool) -> bool:
        """Whether this is the first failure."""
        with self._lock:
            if self._stopping.is_set():
                return False
            if say:
                print(f"error: {printable(cause)}", file=sys.stderr, flush=True)
            self._stopping.set()
            self._tell(cause)
            return True

    def _tell(self, message: str) -> None:
        data = torch.tensor(list(message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")), dtype=torch.uint8)
        peers, self._untold = self._untold, []
        for peer in peers:
            with suppress(RuntimeError):  # it has gone
                dist.send(data, peer, self._group)
