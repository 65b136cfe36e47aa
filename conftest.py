import gc
import os
import re
import sys

import pytest


# The tests compare a GPU's results with the CPU's, and cuDNN would round float32 to TF32.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")

pytest_plugins = ["simulated_gpus.pytest_plugin"]


# `make quick` runs the first case of each test, but for these.
NOT_QUICK = re.compile(
    r"tests/(models|upstream)/|test_(assisted_properties|candidate_generator|architectures|memory)\.py"
    r"|planning/test_(offloading|inputs)|test_replay.py::PlacementTest|test_what_the_error_proposes"
    r"|(ArchitectureMatrix|SpeechPipeline|DolaPlacement|AutoMap)Test"
)
# GPT-QModel runs these formats, and only `make downstream` installs it.
NEEDS_GPTQMODEL = re.compile(r"test_formats\.py::.*(GPTQ|AWQ)")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    first_cases = {re.sub(r"(_\d+(_.*)?|\[.*)$", "", item.nodeid): item for item in reversed(items)}
    for name, item in first_cases.items():
        if not NOT_QUICK.search(name):
            item.add_marker("quick")
    for item in items:
        if NEEDS_GPTQMODEL.search(item.nodeid):
            item.add_marker("downstream")


@pytest.fixture(autouse=True)
def cheap_drafts(request, monkeypatch):
    """A tiny draft costs as much as its tiny target. The default schedule would leave it alone, and test nothing."""
    assembly = sys.modules.get("transformers.generation.decoding.engines.assembly")
    if assembly is not None and not request.node.get_closest_marker("true_costs"):
        costs = assembly.ModelledCosts
        monkeypatch.setattr(assembly, "ModelledCosts", lambda *_: costs(lambda drafted: 1 + 0.02 * drafted, 0.05))


@pytest.fixture(autouse=True)
def no_planned_models():
    """One that an earlier test has kept would hold on to its room."""
    if choices := sys.modules.get("transformers.placement.choices"):
        choices._planned_models.clear()


@pytest.fixture(autouse=True)
def checked_gpus():
    """Each pair of GPUs is checked once in a process. That must not fall to a test that counts copies or memory."""
    if direct_copies := sys.modules.get("transformers.placement.direct_copies"):
        torch = sys.modules["torch"]
        direct_copies.check_pairs(direct_copies.gpus_among(range(torch.cuda.device_count())))


@pytest.fixture(autouse=True)
def no_saved_bus(request, monkeypatch, tmp_path_factory):
    """What the doctor has measured on this machine must not change a test's plan."""
    if bus := sys.modules.get("transformers.placement.bus"):
        monkeypatch.setattr(bus, "FILE", tmp_path_factory.getbasetemp() / f"home-{id(request.node)}" / "bus.json")


def pytest_collection_finish():
    """So that a test's `gc.collect()` need not walk all that was imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """With no network, a test that needs a checkpoint counts as skipped."""
    report = yield
    error = call.excinfo and call.excinfo.value
    while error and type(error).__name__ not in ("LocalEntryNotFoundError", "OfflineModeIsEnabled"):
        error = error.__cause__
    if error and os.environ.get("HF_HUB_OFFLINE") == "1":
        report.outcome, report.longrepr = "skipped", (*report.location[:2], "Skipped: needs a checkpoint")
    return report
