"""Which kernel runs exact attention, and what happens when one raises. The GPU's answers are injected."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from h3q.kernels import exact_attention as module
from support.attention_cases import exact
from support.measures import error

MULTIPROCESSORS = 4
FILLS_THE_GPU = 2 * MULTIPROCESSORS * 64  # tokens at which one head gives FlashAttention 2 no reason to split


@pytest.fixture
def gpu(monkeypatch):
    """A pretend card. ``ran`` lists the kernels that were tried, and those in ``faults`` raise."""
    card = SimpleNamespace(ran=[], faults={}, cudnn=True, flash=True, triton=True)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    chosen = []

    def run(name, q, k, v):
        card.ran.append(name)
        if name in card.faults:
            raise card.faults[name]
        return sdpa(q, k, v)

    @contextlib.contextmanager
    def sdpa_kernel(backend):
        chosen.append(backend.name.partition("_")[0].lower())
        try:
            yield
        finally:
            chosen.pop()

    functional = SimpleNamespace(scaled_dot_product_attention=lambda *qkv: run(chosen[-1] if chosen else "tiled", *qkv))
    triton = module._TRITON._replace(run=lambda *qkv: run("triton", *qkv))
    monkeypatch.setattr(module, "_KERNELS", [triton if each is module._TRITON else each for each in module._KERNELS])
    monkeypatch.setattr(module, "_failed", set())
    monkeypatch.setattr(module, "F", functional)
    monkeypatch.setattr(module, "sdpa_kernel", sdpa_kernel)
    monkeypatch.setattr(module, "_is_nvidia", lambda device: True)
    monkeypatch.setattr(module, "can_use_cudnn_attention", lambda parameters: card.cudnn)
    monkeypatch.setattr(module, "can_use_flash_attention", lambda parameters: card.flash)
    monkeypatch.setattr(module, "kernel_for", lambda operation, device: "plain" if card.triton else None)
    properties = SimpleNamespace(multi_processor_count=MULTIPROCESSORS)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    module._announce_without_cudnn.cache_clear()
    return card


def inputs(tokens, heads=1, dtype=torch.bfloat16):
    return torch.randn(3, 1, heads, tokens, 64).to(dtype)


def test_cudnn_that_raises_is_tried_once_and_announced_once(gpu, caplog):
    gpu.faults["cudnn"] = RuntimeError("cuDNN Frontend error: [cudnn_frontend] Error: No execution plans\nsupport it.")
    qkv = inputs(100)
    for _ in range(2):
        assert error(module.accelerated_attention(*qkv), exact(*qkv)) < 4e-3
    assert gpu.ran == ["cudnn", "triton", "triton"]
    (notice,) = caplog.messages
    assert "cuDNN failed" in notice
    assert "No execution plans support it" in notice


def test_every_kernel_raising_still_gives_the_result(gpu):
    gpu.faults = dict.fromkeys(("cudnn", "flash", "triton", "efficient"), RuntimeError("no kernel image"))
    qkv = inputs(FILLS_THE_GPU)
    assert error(module.accelerated_attention(*qkv), exact(*qkv)) < 4e-3
    assert gpu.ran == ["cudnn", "flash", "triton", "efficient", "tiled"]


@pytest.mark.parametrize(
    "fault",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    ],
)
def test_running_out_of_memory_never_changes_the_kernel(gpu, caplog, fault):
    gpu.faults["cudnn"] = fault
    with pytest.raises(torch.OutOfMemoryError):
        module.accelerated_attention(*inputs(100))
    gpu.faults.clear()
    module.accelerated_attention(*inputs(100))
    assert gpu.ran == ["cudnn", "cudnn"]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("tokens", "dtype", "lacks", "expected"),
    [
        (FILLS_THE_GPU, torch.bfloat16, [], "flash"),
        (FILLS_THE_GPU - 64, torch.bfloat16, [], "triton"),
        (FILLS_THE_GPU, torch.bfloat16, ["flash"], "triton"),
        (100, torch.bfloat16, ["triton"], "efficient"),
        (100, torch.float32, [], "efficient"),
    ],
)
def test_without_cudnn_the_choice_ignores_the_number_of_heads(gpu, tokens, dtype, lacks, expected):
    for name in ("cudnn", *lacks):
        setattr(gpu, name, False)
    for heads in (1, 3, 16):
        module.accelerated_attention(*inputs(tokens, heads, dtype))
    assert gpu.ran == [expected] * 3


def test_a_prompt_of_any_length_goes_without_cudnn_and_without_a_notice(gpu, caplog):
    for tokens in (100, 2100):
        qkv = inputs(tokens)
        assert error(module.accelerated_attention(*qkv, is_prompt=True), exact(*qkv)) < 4e-3
    assert gpu.ran == ["efficient"] * 2
    assert not caplog.messages


def test_a_long_sequence_without_cudnn_says_so_once(gpu, caplog):
    gpu.cudnn = False
    for _ in range(2):
        module.accelerated_attention(*inputs(2100))
    (notice,) = caplog.messages
    assert "FlashAttention 2" in notice


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [300, 2000, 16000, 24000])
def test_without_cudnn_head_groups_keep_the_bits(monkeypatch, tokens):
    monkeypatch.setattr(module, "can_use_cudnn_attention", lambda parameters: False)
    q, k, v = torch.randn(1, tokens, 3, 14, 128, device="cuda").bfloat16().permute(2, 0, 3, 1, 4)
    whole = module.exact_attention(q, k, v)
    assert error(whole[:, :2, -256:], exact(q[:, :2, -256:], k[:, :2], v[:, :2])) < 4e-3
    for group in (slice(0, 1), slice(3, 7)):
        assert torch.equal(module.exact_attention(*(x[:, group].contiguous() for x in (q, k, v))), whole[:, group])
