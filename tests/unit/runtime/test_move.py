"""Moving a loaded stack to another placement changes no byte, reads little, and survives interruption."""

import itertools
import weakref
from dataclasses import replace

import pytest
import torch

from h3q.runtime import offload
from h3q.runtime.offload import LayerOffloader, Placement
from support.layer_stacks import make_stack

PLACEMENTS = [Placement(*counts) for counts in [(7, 0), (0, 7), (0, 0), (2, 2), (4, 3), (5, 1), (1, 5)]]
TENSORS_PER_LAYER = 2


class Cancelled(Exception):
    pass


def raise_at_call(number, error):
    calls = itertools.count()

    def maybe_raise(*_):
        if next(calls) == number:
            raise error

    return maybe_raise


@pytest.mark.parametrize("ready", ["F32", "BF16"])
def test_every_move_keeps_the_bytes_and_reads_only_what_was_on_disk(device, ready):
    stack = make_stack(ready=ready)
    for old, new in itertools.product(PLACEMENTS, repeat=2):
        offloader = LayerOffloader(stack.specs, device, old)
        before = dict(offloader.resident)
        reads = stack.reads
        progress = []
        offloader.move_to(new, advance=progress.append)
        assert offloader.placement == new
        assert sum(progress) == 7
        assert stack.reads - reads == TENSORS_PER_LAYER * max(0, sum(new) - sum(old))
        unmoved = [index for index, layer in offloader.resident.items() if layer is before.get(index)]
        assert len(unmoved) == min(old.resident, new.resident)
        stack.assert_yielded_by(offloader)


def test_memory_is_freed_before_more_is_taken(monkeypatch):
    alive = weakref.WeakSet()
    counts = []

    class CountedBuffer(offload.PinnedBuffer):
        def __init__(self, size):
            super().__init__(size)
            alive.add(self)
            counts.append(len(alive))

    monkeypatch.setattr(offload, "PinnedBuffer", CountedBuffer)
    offloader = LayerOffloader(make_stack().specs, torch.device("cpu"), Placement(3, 3))
    offloader.move_to(Placement(0, 3))
    offloader.move_to(Placement(3, 3))
    assert counts == [1, 2, 3] * 3


def test_a_layer_that_leaves_the_device_is_unloaded_from_its_model():
    model = {}
    specs = [
        replace(spec, build=lambda tensors, i=i: model.update({i: tensors}), unload=lambda i=i: model.pop(i))
        for i, spec in enumerate(make_stack().specs)
    ]
    offloader = LayerOffloader(specs, torch.device("cpu"), Placement(7))
    offloader.move_to(Placement(2, 2))
    assert len(model) == 2
    assert model.keys() == offloader.resident.keys()


@pytest.mark.parametrize(("old", "new"), [((5, 1), (1, 3)), ((1, 2), (4, 3))])
@pytest.mark.parametrize("call", range(7))
def test_a_cancelled_move_leaves_a_working_stack(device, old, new, call):
    stack = make_stack(ready="BF16")
    offloader = LayerOffloader(stack.specs, device, Placement(*old))
    with pytest.raises(Cancelled):
        offloader.move_to(Placement(*new), advance=raise_at_call(call, Cancelled))
    stack.assert_yielded_by(offloader)
    offloader.move_to(Placement(*old))
    assert offloader.placement == old
    stack.assert_yielded_by(offloader)


@pytest.mark.parametrize("call", range(8))
def test_running_out_of_memory_leaves_a_working_stack(device, call):
    stack = make_stack(ready="BF16")
    offloader = LayerOffloader(stack.specs, device, Placement(1, 2))
    allocate = offloader._allocate
    fail = raise_at_call(call, torch.OutOfMemoryError)
    offloader._allocate = lambda size: fail() or allocate(size)
    with pytest.raises(torch.OutOfMemoryError):
        offloader.move_to(Placement(5, 2))
    stack.assert_yielded_by(offloader)
    offloader.move_to(Placement(5, 2))
    assert offloader.placement == (5, 2)
    stack.assert_yielded_by(offloader)


@pytest.mark.parametrize("layers_taken", range(1, 7))
def test_an_abandoned_pass_does_not_disturb_the_next(device, layers_taken):
    stack = make_stack()
    offloader = LayerOffloader(stack.specs, device, Placement(1, 3))
    abandoned = iter(offloader)
    for _ in range(layers_taken):
        next(abandoned)
    stack.assert_yielded_by(offloader)
    offloader.move_to(Placement(0, 2))
    stack.assert_yielded_by(offloader)
    with pytest.raises(RuntimeError, match="moved"):
        next(abandoned)


@pytest.mark.gpu
def test_leaving_the_device_frees_its_memory():
    device = torch.device("cuda", torch.cuda.current_device())
    stack = make_stack(size=2**18)
    offloader = LayerOffloader(stack.specs, device, Placement(7))
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    offloader.move_to(Placement(2, 3))
    assert torch.cuda.max_memory_allocated(device) <= before
    assert before - torch.cuda.memory_allocated(device) >= 5 * stack.specs[0].nbytes
    assert [buffer.bytes.is_pinned() for buffer in offloader._host_buffers.values()] == [True] * 3
