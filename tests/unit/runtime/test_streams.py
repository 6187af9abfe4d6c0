"""Streaming on a GPU while one stream lags far behind the other, so that any missing wait gives wrong bytes."""

import pytest
import torch

from h3q.runtime import pinning, transfer
from h3q.runtime.offload import LayerOffloader, Placement
from support.layer_stacks import make_stack

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 20_000_000  # about 10 ms, in which the host can queue many layers
LAYER_VALUES = 2**16


@pytest.fixture
def gpu():
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["pinned", "relayed"])
def _host_memory(request, monkeypatch):
    """Run with layers pinned, and with layers that are relayed through the staging buffers in several chunks."""
    monkeypatch.setattr(pinning, "_ledger", pinning._Ledger())
    if request.param == "relayed":
        monkeypatch.setattr(pinning, "pinning_cap", lambda: 0)
        monkeypatch.setattr(transfer, "_RELAY_BYTES", 100_000)


@pytest.fixture(params=["compute", "copy"])
def before_use(request, monkeypatch):
    """Delay one stream. Returns what a test calls before it uses each layer."""
    if request.param == "compute":
        return lambda: torch.cuda._sleep(DELAY_CYCLES)
    copy = transfer.WeightCopier._copy

    def delayed_copy(self, *args, **kwargs):
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(DELAY_CYCLES)
        return copy(self, *args, **kwargs)

    monkeypatch.setattr(transfer.WeightCopier, "_copy", delayed_copy)
    return lambda: None


@pytest.mark.usefixtures("_host_memory")
@pytest.mark.parametrize("ready", ["F32", "BF16"])
@pytest.mark.parametrize("placement", [(0, 7), (0, 0), (2, 2), (7, 0)])
def test_streaming(gpu, before_use, placement, ready):
    stack = make_stack(ready=ready, size=LAYER_VALUES)
    offloader = LayerOffloader(stack.specs, gpu, Placement(*placement))
    for _ in range(2):  # the first pass allocates and pins, which can make the host wait
        stack.assert_yielded_by(offloader, before_use)


@pytest.mark.usefixtures("_host_memory")
@pytest.mark.parametrize("ready", ["F32", "BF16"])
def test_moving_while_the_device_is_busy(gpu, before_use, ready):
    stack = make_stack(ready=ready, size=LAYER_VALUES)
    offloader = LayerOffloader(stack.specs, gpu, Placement(7))
    for placement in [(2, 3), (6, 1), (0, 0), (3, 4), (0, 7), (7, 0)]:
        weights = []
        for layer in offloader:
            before_use()
            weights.append(layer["weight"].clone())
        offloader.move_to(Placement(*placement))  # with that pass still queued
        for weight, expected in zip(weights, stack.expected, strict=True):
            assert torch.equal(weight.cpu(), expected["weight"])
    stack.assert_yielded_by(offloader, before_use)


@pytest.mark.usefixtures("_host_memory")
@pytest.mark.parametrize("placement", [(0, 7), (0, 0)])
def test_an_abandoned_pass_writes_into_nothing_that_was_freed(gpu, before_use, placement):
    stack = make_stack(size=LAYER_VALUES)
    offloader = LayerOffloader(stack.specs, gpu, Placement(*placement))
    stack.assert_yielded_by(offloader)
    layers = iter(offloader)
    for _ in range(3):
        next(layers)
        before_use()
    layers.close()
    reusing_the_slots = [torch.zeros(stack.specs[0].nbytes, dtype=torch.uint8, device=gpu) for _ in range(2)]
    stack.assert_yielded_by(offloader, before_use)
    assert not any(tensor.any() for tensor in reusing_the_slots)


def test_the_delay_exposes_a_missing_wait(gpu, monkeypatch):
    """Without the events that guard the slots, copies overwrite layers that delayed computing hasn't yet read."""
    stack = make_stack(size=LAYER_VALUES)
    offloader = LayerOffloader(stack.specs, gpu, Placement(0, 7))

    def delay():
        torch.cuda._sleep(5 * DELAY_CYCLES)

    stack.assert_yielded_by(offloader, delay)  # loads the kernels and fills the allocator's cache
    monkeypatch.setattr(transfer.WeightCopier, "record_event", lambda self: None)
    with pytest.raises(AssertionError, match="differs"):
        stack.assert_yielded_by(offloader, delay)
