"""Each check passes on a sound machine, and finds its fault. They run in this process here, which is faster."""

from unittest import mock

import pytest
import torch

import simulated_gpus
from simulated_gpus import faults
from transformers.doctor import checks, model_checks
from transformers.doctor.checks import CHECKS, Check
from transformers.doctor.outcome import Status
from transformers.placement import host_route
from transformers.placement.bus import saved_bus
from transformers.placement.expert_cache.base import LayerCache

from ..expert_cache.utils import without_triton
from ..faulty_machines import as_a_new_process, needs_faults


BY_NAME = {check.name: check for check in CHECKS}


@pytest.fixture(autouse=True)
def new_process(checked_gpus):
    with as_a_new_process():
        yield


def outcome_of(name):
    return BY_NAME[name].skipped() or BY_NAME[name].run()


@needs_faults
@pytest.mark.parametrize("name", BY_NAME)
def test_a_sound_machine_passes(name):
    outcome = outcome_of(name)
    assert (outcome.status, outcome.cure) == (Status.OK, ""), outcome
    assert (saved_bus(3) is not None) == (name == "bus")


def corrupt():
    return faults.corrupt_copies((1, 0), (0, 3))


FAULTS = [
    ("copies", corrupt, Status.WRONG, "from GPU 0 to 3, 1 to 0. Turn off the IOMMU"),
    ("copies", lambda: faults.corrupt_copies((2, 3), from_bytes=2**24), Status.WRONG, "from GPU 2 to 3."),
    ("split", corrupt, Status.OK, "through the host"),
    ("drafted", corrupt, Status.OK, "accepted"),
    ("replayed", corrupt, Status.UNAVAILABLE, "IOMMU"),
    ("pinned", faults.unlockable_ram, Status.UNAVAILABLE, "could not be locked"),
    ("cached", faults.unlockable_ram, Status.UNAVAILABLE, "ulimit -l"),
    ("bus", faults.unlockable_ram, Status.UNAVAILABLE, "ulimit -l"),
    ("pinned", faults.wrong_pinned_reads, Status.WRONG, "offload_pinned=False"),
    ("cached", faults.wrong_pinned_reads, Status.WRONG, "expert_cache=0"),
    ("cached", faults.wrong_expert_kernel, Status.WRONG, "kernel gave a wrong result"),
    ("cached", without_triton, Status.UNAVAILABLE, "Install Triton"),
    ("replayed", faults.wrong_replays, Status.WRONG, "other results than a real step"),
    ("replayed", faults.failing_captures, Status.UNAVAILABLE, "error during capture"),
    ("split", lambda: simulated_gpus.free_memory({0: 0}), Status.UNAVAILABLE, "Stop the programs"),
]


@needs_faults
@pytest.mark.parametrize(("name", "fault", "status", "words"), FAULTS)
def test_a_fault_is_found(name, fault, status, words):
    with fault():
        outcome = outcome_of(name)
    assert outcome.status is status and words in f"{outcome.detail} {outcome.cure}", outcome


@needs_faults
def test_corruption_that_the_check_at_dispatch_misses_shows_in_the_split():
    with corrupt(), mock.patch.object(host_route, "add"):
        assert outcome_of("split").status is Status.WRONG


def stays_on_one_gpu():
    return mock.patch("transformers.PreTrainedModel.set_device_map", lambda model, *_, **__: model.to(0))


@needs_faults
@pytest.mark.parametrize(
    ("name", "bypass"),
    [
        *((name, stays_on_one_gpu) for name in ("split", "offloaded", "pinned")),
        ("cached", lambda: mock.patch.object(LayerCache, "serves", return_value=False)),
        ("drafted", lambda: mock.patch.object(model_checks, "_blurred", lambda _: drafts_nonsense())),
        ("replayed", lambda: mock.patch("transformers.generation.decoding.entry.plan_plain_call", no_replay)),
    ],
)
def test_right_tokens_are_not_enough_if_the_path_did_not_run(name, bypass):
    with bypass():
        outcome = outcome_of(name)
    assert outcome.status in (Status.WRONG, Status.UNAVAILABLE) and "differ" not in outcome.detail, outcome


def drafts_nonsense():
    draft = model_checks.tiny_llama()
    torch.nn.init.zeros_(draft.lm_head.weight)
    return draft


def no_replay(_):
    return mock.Mock(decisions={}, uses=lambda _: False)


@pytest.mark.parametrize(
    ("gpus", "has_accelerate", "skipped"),
    [
        (0, True, {"copies", "split", "pinned", "cached", "replayed", "bus"}),
        (1, True, {"copies", "split"}),
        (2, False, {"split", "offloaded", "pinned", "cached"}),
    ],
)
def test_what_does_not_apply_is_skipped(gpus, has_accelerate, skipped):
    with mock.patch.multiple(checks, gpu_count=lambda: gpus, has_accelerate=lambda: has_accelerate):
        assert {check.name for check in CHECKS if check.skipped()} == skipped


@pytest.mark.native
@pytest.mark.parametrize("name", BY_NAME)
def test_nothing_fails_on_this_machine(name):
    outcome = outcome_of(name)
    assert not outcome.status.is_failure, outcome
    assert outcome.status is Status.OK or name not in ("offloaded", "drafted")


def test_an_error_is_an_outcome_with_no_path():
    outcome = Check("reading", lambda: open("/no/such folder/file")).run()
    assert outcome[:2] == (Status.CRASHED, "FileNotFoundError: [Errno 2] No such file or directory: '<path>'.")
