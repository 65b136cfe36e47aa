"""Pinning on machines that differ from the usual one: in their addresses, their kernel, and their RAM."""

import copy
import gc
import mmap
import os
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import simulated_gpus
from simulated_gpus import host_memory
from transformers.placement import ram
from transformers.placement.offload import pages
from transformers.placement.offload.pinned import is_pinned

from ..placement_utils import shallow_model
from .test_offload import assert_same_logits, offloaded, saved, warnings_of


pytestmark = [
    pytest.mark.skipif(not simulated_gpus.is_installed(), reason="tests/hardware has these for a real GPU"),
    pytest.mark.filterwarnings("ignore"),
]
GPU = torch.device("cuda", 0)
SIZE = 2**16


@pytest.fixture
def reference():
    return shallow_model("llama")


def assert_hooks_take_over(reference, reason):
    with warnings_of("pinned") as warning:
        model = offloaded(reference, "pinned")
    assert warning.call_count == 1 and reason in warning.call_args[0][0]
    assert model.lm_head.weight.is_cpu
    assert_same_logits(model, reference)


@pytest.mark.parametrize("hip", [None, "7.2"])
def test_a_gpu_that_sees_the_pages_at_another_address(reference, hip):
    unused = "cuMemHostGetDevicePointer_v2" if hip else "hipHostGetDevicePointer"
    with simulated_gpus.separate_addresses(), mock.patch("torch.version.hip", hip):
        with mock.patch.object(host_memory.driver, unused, None):
            model = offloaded(reference, "pinned")
    assert is_pinned(model.lm_head.weight)
    assert_same_logits(model, reference)
    assert_same_logits(type(model).from_pretrained(saved(model), device_map=0), reference)


def test_a_driver_that_gives_no_address(reference):
    gc.collect()
    before = dict(host_memory.locked)
    with mock.patch.object(host_memory.driver, "cuMemHostGetDevicePointer_v2", return_value=1):
        assert_hooks_take_over(reference, "cannot map pages")
    gc.collect()
    assert host_memory.locked == before


def test_a_kernel_without_huge_pages():
    with mock.patch.object(mmap, "MADV_HUGEPAGE", -1):
        assert pages.mapped_copy(torch.ones(2), GPU).tolist() == [1, 1]


def is_mapped(address):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def holds_in_a_child(check):
    if not (child := os.fork()):
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def test_a_forked_child_has_the_pages_only_once_they_are_unlocked():
    locked = pages.Pages(SIZE, GPU)
    host, address = locked.host, locked.host.data_ptr()
    host[0] = 7
    assert holds_in_a_child(lambda: not is_mapped(address))
    del locked
    assert holds_in_a_child(lambda: host[0] == 7)


def test_a_forked_child_never_unmaps_what_it_does_not_have():
    held = [pages.Pages(SIZE, GPU)]
    host = weakref.ref(held[0].host)
    assert holds_in_a_child(lambda: held.clear() or host() is not None)


def test_pages_that_cannot_be_unlocked_stay_mapped_until_they_can():
    locked = pages.Pages(SIZE, GPU)
    host = weakref.ref(locked.host)
    with mock.patch.object(host_memory.runtime, "cudaHostUnregister", return_value=1):
        del locked
    assert host() is not None
    pages.Pages(SIZE, GPU)
    assert host() is None


def available(size):
    return mock.patch("psutil.virtual_memory", return_value=SimpleNamespace(available=size))


def test_a_checkpoint_that_ram_cannot_hold_is_not_pinned_at_all(reference):
    largest = max(weight.nbytes for weight in reference.parameters())
    with available(2 * largest), mock.patch.object(host_memory.runtime, "cudaHostRegister") as register:
        assert_hooks_take_over(reference, "more of RAM are needed")
    register.assert_not_called()


def test_weights_that_are_in_ram_already_need_room_for_one_at_a_time(reference):
    largest = max(weight.nbytes for weight in reference.parameters())
    with available(2 * largest):
        reference.set_device_map({"": "cpu", "model.norm": 0}, offload_pinned=True)
    assert is_pinned(reference.lm_head.weight)
    with available(largest // 2), pytest.raises(RuntimeError, match="more of RAM are needed"):
        copy.deepcopy(reference)


V2 = {"memory.max": "1000", "memory.current": "900", "memory.stat": "anon 600\nactive_file 100\ninactive_file 200"}
V1 = {
    "memory.limit_in_bytes": "1000",
    "memory.usage_in_bytes": "900",
    "memory.stat": "inactive_file 5\ntotal_active_file 100\ntotal_inactive_file 200",
}


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/", {"": V2}, 400),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "max"}}, 400),
        ("0::/job", {"job": V2 | {"memory.max": "max"}}, 5000),
        ("0::/job", {"job": V2 | {"memory.max": "9000"}}, 5000),
        ("4:memory:/hidden/by/docker\n1:cpu:/", {"memory": V1}, 400),
        ("", {}, 5000),
    ],
)
def test_the_limits_of_cgroups(tmp_path, membership, groups, expected):
    (tmp_path / "cgroup").write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / group / name).write_text(text + "\n")
    with available(5000), mock.patch.multiple(ram, PROCESS=tmp_path, CGROUPS=tmp_path):
        assert ram.available_ram() == expected
