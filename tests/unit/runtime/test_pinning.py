"""Pinning that is capped, refused or pointless: layers still wait in RAM, and give the same bytes."""

import gc
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from h3q.errors import H3QError
from h3q.runtime import pinning, transfer
from h3q.runtime.offload import LayerOffloader, Placement
from h3q.runtime.pinning import PinnedBuffer
from support.layer_stacks import make_stack

CPU = torch.device("cpu")
OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class FakeDriver:
    """CUDA's pinning calls, which refuse past a limit and leave the error for the next kernel launch to raise."""

    def __init__(self):
        self.limit = math.inf
        self.pinned = {}
        self.refusals = 0
        self.has_pending_error = False

    def cudaHostRegister(self, address, size, flags):
        if sum(self.pinned.values()) + size > self.limit:
            self.refusals += 1
            self.has_pending_error = True
            return OUT_OF_MEMORY
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]
        return 0

    def launch(self, *args, **kwargs):
        if self.has_pending_error:
            self.has_pending_error = False
            raise RuntimeError("CUDA error: out of memory")


@pytest.fixture(autouse=True)
def _fresh_ledger(monkeypatch):
    monkeypatch.setattr(pinning, "_ledger", pinning._Ledger())
    monkeypatch.setattr(transfer, "_RELAY_BYTES", 1000)  # so that a layer takes several chunks


@pytest.fixture
def driver(monkeypatch):
    """Make the CPU pass for a GPU with memory of its own."""
    driver = FakeDriver()
    monkeypatch.setattr(pinning, "has_unified_memory", lambda device: False)
    monkeypatch.setattr(transfer.WeightCopier, "_is_read_in_place", lambda *_: False)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch, "ones", driver.launch)
    yield driver
    if driver.pinned:
        gc.collect()  # buffers must be unpinned while the driver is still this one


def pinned_layers(offloader):
    return sum(buffer.is_pinned for buffer in offloader._host_buffers.values())


def pretend_system(monkeypatch, platform, release, total_ram):
    monkeypatch.setattr(pinning, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(pinning, "platform", SimpleNamespace(release=lambda: release))
    monkeypatch.setattr(pinning, "total_ram", lambda: total_ram)


@pytest.mark.parametrize("layers_allowed", [0, 2.5])
@pytest.mark.parametrize("placement", [(0, 7), (0, 5)])
def test_a_refused_pin_is_survived_with_one_notice(driver, caplog, layers_allowed, placement):
    stack = make_stack()
    driver.limit = layers_allowed * stack.specs[0].nbytes
    offloader = LayerOffloader(stack.specs, CPU, Placement(*placement))
    assert offloader.placement == placement
    assert pinned_layers(offloader) == int(layers_allowed)
    assert driver.refusals == 1
    reads = stack.reads
    stack.assert_yielded_by(offloader)
    assert stack.reads - reads == 2 * (7 - sum(placement))  # unpinned layers aren't read again
    offloader.move_to(Placement(7))
    stack.assert_yielded_by(offloader)
    assert not driver.has_pending_error
    assert not driver.pinned
    assert ["pins no more" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("platform", "release", "expected"),
    [("win32", "11", 4), ("linux", "5.15.167.4-microsoft-standard-WSL2", 4), ("linux", "6.8.0-generic", 7)],
)
def test_windows_and_wsl_pin_two_fifths_of_ram(driver, monkeypatch, caplog, platform, release, expected):
    stack = make_stack()
    layer_bytes = stack.specs[0].nbytes
    pretend_system(monkeypatch, platform, release, total_ram=11 * layer_bytes)
    offloader = LayerOffloader(stack.specs, CPU, Placement(0, 7))
    stack.assert_yielded_by(offloader)
    is_capped = expected < 7
    staging = [1000, 1000] if is_capped else []
    assert sorted(driver.pinned.values()) == staging + [layer_bytes] * expected
    assert len(caplog.messages) == int(is_capped)


def test_freed_buffers_make_room_under_the_cap(driver, monkeypatch):
    pretend_system(monkeypatch, "win32", "11", total_ram=10_000)
    first = PinnedBuffer(3000).pin(CPU)
    assert first.is_pinned
    assert not PinnedBuffer(3000).pin(CPU).is_pinned
    del first
    assert PinnedBuffer(3000).pin(CPU).is_pinned


@pytest.mark.parametrize("kind", ["cuda", "mps", "cpu"])
def test_unified_memory_pins_nothing(monkeypatch, caplog, kind):
    driver = FakeDriver()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=1))
    assert not PinnedBuffer(4096).pin(torch.device(kind), is_staging=True).is_pinned
    assert not driver.pinned
    assert not caplog.messages


def test_staging_made_in_inference_mode_works_outside_it(driver):
    stack = make_stack()
    driver.limit = 0
    offloader = LayerOffloader(stack.specs, CPU, Placement(0, 7))
    with torch.inference_mode():
        stack.assert_yielded_by(offloader)
    stack.assert_yielded_by(offloader)


def test_refused_ram_gives_one_line(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr(pinning.mmap, "mmap", refuse)
    with pytest.raises(H3QError, match="Lower --max-ram"):
        PinnedBuffer(2**30)


@pytest.mark.gpu
@pytest.mark.parametrize("pins_allowed", [0, 2])
def test_a_real_refusal_leaves_cuda_working(monkeypatch, caplog, pins_allowed):
    runtime = torch.cuda.cudart()
    error_codes = []

    def register(address, size, flags):
        if len(error_codes) >= pins_allowed:
            address, size = 0, 0  # CUDA refuses this, and keeps the error for the next launch
        error_codes.append(int(runtime.cudaHostRegister(address, size, flags)))
        return error_codes[-1]

    failing = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=runtime.cudaHostUnregister)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: failing)
    device = torch.device("cuda", torch.cuda.current_device())
    stack = make_stack()
    offloader = LayerOffloader(stack.specs, device, Placement(0, 5))
    stack.assert_yielded_by(offloader)
    assert any(error_codes)
    assert pinned_layers(offloader) == pins_allowed
    assert (torch.ones(3, device=device) + 1).sum().item() == 6
    assert sum("pins no more" in message for message in caplog.messages) == 1
