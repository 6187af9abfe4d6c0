"""The memory that a plan may use in a container, and on a device that shares the host's RAM."""

import mmap
from types import SimpleNamespace

import psutil
import pytest
import torch

from h3q.arithmetic import GIB
from h3q.runtime import host_memory
from h3q.runtime.memory import MemorySize, StackFootprint, available_memory, resident_ram
from h3q.runtime.offload import Placement
from support.layer_stacks import make_stack

CUDA = torch.device("cuda", 0)
SLACK = 1.05
DRIVER = GIB / 4
V1_UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def system_files(tmp_path, monkeypatch):
    """Make the machine one with 100 GiB free. Returns a function that writes files of /proc and /sys."""
    monkeypatch.setattr(host_memory, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB, total=128 * GIB))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def pretend_gpu(monkeypatch, *, integrated):
    """Pretend to have a GPU that reports 20 GiB free, and 1 GiB in PyTorch's cache."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=int(integrated)))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20 * GIB, 128 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 3 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 2 * GIB)


def v2_group(folder, limit, usage, cache=0, high="max"):
    stat = f"anon 1\nfile {9 * GIB}\nshmem {GIB}\nactive_file {cache // 4}\ninactive_file {cache - cache // 4}"
    files = {"memory.max": limit, "memory.high": high, "memory.current": usage, "memory.stat": stat}
    return {f"{folder}/{name}": text for name, text in files.items()}


def v1_group(folder, limit, usage, cache=0):
    stat = f"inactive_file 5\ntotal_active_file {cache // 4}\ntotal_inactive_file {cache - cache // 4}"
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}
    return {f"{folder}/{name}": text for name, text in files.items()}


def process_in(groups, mounts=""):
    return {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}


TOP = "sys/fs/cgroup"
CONTAINERS = {
    "no control groups": ({}, 100),
    "v2, unlimited": (process_in("0::/") | v2_group(TOP, "max", 5 * GIB), 100),
    "v2": (process_in("0::/") | v2_group(TOP, 16 * GIB, 4 * GIB), 12),
    "v2, full of page cache": (process_in("0::/") | v2_group(TOP, 16 * GIB, 16 * GIB, cache=13 * GIB), 13),
    "v2, throttled first": (process_in("0::/") | v2_group(TOP, 16 * GIB, 4 * GIB, high=10 * GIB), 6),
    "v2, over its limit": (process_in("0::/") | v2_group(TOP, "max", 4 * GIB, high=3 * GIB), 0),
    "v2, above the machine's RAM": (process_in("0::/") | v2_group(TOP, 500 * GIB, GIB), 100),
    "v2, a parent that siblings fill": (
        process_in("0::/pod/app")
        | v2_group(f"{TOP}/pod", 32 * GIB, 27 * GIB)
        | v2_group(f"{TOP}/pod/app", 16 * GIB, GIB),
        5,
    ),
    "v2, mounted elsewhere": (
        process_in("0::/job", "30 23 0:26 / /groups rw shared:4 - cgroup2 cgroup2 rw")
        | v2_group("groups/job", 8 * GIB, GIB),
        7,
    ),
    "v1, unlimited": (process_in("4:memory:/") | v1_group(f"{TOP}/memory", V1_UNLIMITED, GIB), 100),
    "v1, only its own group mounted": (
        process_in("5:cpu:/x\n4:memory:/docker/abc", f"9 8 0:3 /docker/abc /{TOP}/memory ro - cgroup cgroup rw,memory")
        | v1_group(f"{TOP}/memory", 16 * GIB, 10 * GIB, cache=4 * GIB),
        10,
    ),
    "v1 beside v2, nested": (
        process_in("4:cpu,memory:/slurm/job\n0::/other")
        | v1_group(f"{TOP}/memory/slurm", 24 * GIB, 2 * GIB)
        | v1_group(f"{TOP}/memory/slurm/job", V1_UNLIMITED, GIB),
        22,
    ),
    "unreadable figures": (process_in("junk\n0::/", "junk") | v2_group(TOP, "", "?"), 100),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_the_tightest_limit_bounds_ram(system_files, name):
    files, gib = CONTAINERS[name]
    system_files(files)
    assert host_memory.available_ram() == gib * GIB


def test_a_container_bounds_the_plan(system_files, monkeypatch):
    system_files(CONTAINERS["v2"][0])
    pretend_gpu(monkeypatch, integrated=False)
    assert available_memory(CUDA) == MemorySize((21 * GIB - DRIVER) / SLACK, 10 * GIB)
    assert available_memory(CUDA, processes=2).ram == 5 * GIB
    assert available_memory(torch.device("cpu")) == MemorySize(10 * GIB / SLACK, 0)


def test_an_integrated_gpu_has_one_pool(monkeypatch):
    pretend_gpu(monkeypatch, integrated=True)
    monkeypatch.setattr("h3q.runtime.memory.resident_ram", lambda: 2 * GIB)
    assert available_memory(CUDA) == MemorySize((99 * GIB - DRIVER) / SLACK, 0)
    assert available_memory(CUDA, max_vram=8) == MemorySize(8 * GIB / SLACK, 0)
    assert available_memory(CUDA, max_ram=10) == MemorySize((9 * GIB - DRIVER) / SLACK, 0)


@pytest.mark.parametrize(("recommended", "expected"), [(64, 62), (120, 99)])
def test_a_mac_has_one_pool_within_metals_limit(monkeypatch, recommended, expected):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: recommended * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 3 * GIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 2 * GIB)
    assert available_memory(torch.device("mps")) == MemorySize(expected * GIB / SLACK, 0)


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_one_pool_pays_for_the_staging_buffers_and_holds_no_second_copy(monkeypatch, kind):
    pretend_gpu(monkeypatch, integrated=True)
    stack = StackFootprint.of(make_stack(count=10).specs, torch.device(kind))
    placement = stack.place(MemorySize(7 * stack.each, 0), work=0)
    assert placement == Placement(3, 0)  # beside two staging buffers and two slots
    assert stack.held(placement) == MemorySize(5 * stack.each, 0)


def test_resident_ram_follows_allocations():
    before = resident_ram()
    with mmap.mmap(-1, 2**26) as block:  # new pages, whereas malloc may have some that are resident already
        block[:: mmap.PAGESIZE] = b"x" * (len(block) // mmap.PAGESIZE)
        assert resident_ram() - before == pytest.approx(len(block), rel=0.5)
