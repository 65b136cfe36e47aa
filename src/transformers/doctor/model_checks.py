"""Each check runs a tiny model by one path, compares it with one device, and makes sure that the path was taken."""

import copy
import functools
import logging
import tempfile
from typing import TYPE_CHECKING, Any

import torch

from ..placement import direct_copies, host_route
from ..placement.expert_cache.attachment import caches_in, release, why_the_host_waits
from ..placement.expert_cache.row_copies import WRONG_RESULT
from ..placement.expert_cache.slots import RAM_IS_NOT_LOCKED
from ..placement.hooks import compute_devices, has_offloaded_weights
from ..placement.offload.disk import is_on_disk
from ..placement.offload.pinned import is_pinned
from .link_checks import LOCKING_CURE
from .machine import gpu_count, has_accelerate
from .outcome import REPORT_IT, Outcome, Status
from .privacy import first_line
from .trial import LAYERS, NEW_TOKENS, Trial, logged_warnings, tiny_llama, tiny_mixture


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


GRAPH_CURE = "Update the GPU's driver and torch."


def check_split() -> Outcome:
    gpus = gpu_count()
    model = tiny_llama(layers=max(LAYERS, gpus))
    trial = Trial(model)
    model.set_device_map(_split_map(model, gpus))
    if mismatch := trial.mismatch():
        return _wrong(mismatch, "Use one GPU.")
    devices = compute_devices(model)
    if len(devices) < gpus:
        return _wrong(f"The model is on {len(devices)} of the {gpus} GPUs in its map.")
    if host_route.is_used_among(devices):
        return Outcome(Status.OK, f"Over {gpus} GPUs, with copies through the host where direct ones are corrupt.")
    return Outcome(Status.OK, f"Over {gpus} GPUs.")


def check_offloaded() -> Outcome:
    model = tiny_llama()
    trial = Trial(model)
    device_map = {"": trial.device, "model.layers.1": "cpu", "model.layers.2": "disk"}
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model.set_device_map(device_map, offload_folder=folder)
        if mismatch := trial.mismatch():
            return _wrong(mismatch)
    if not any(map(is_on_disk, model.parameters())) or (gpu_count() and not has_offloaded_weights(model)):
        return _wrong("The weights are not where their map puts them.")
    return Outcome(Status.OK, "To RAM and to disk." if gpu_count() else "To disk.")


def check_pinned() -> Outcome:
    model = tiny_llama()
    trial = Trial(model)
    with logged_warnings() as warnings:
        model.set_device_map({"": 0, "model.layers": "cpu"}, offload_pinned=True)
    if mismatch := trial.mismatch():
        return _wrong(mismatch, "Pass `offload_pinned=False`.")
    if not any(map(is_pinned, model.parameters())):
        return Outcome(Status.UNAVAILABLE, _reason(warnings, "offload_pinned"), LOCKING_CURE)
    return Outcome(Status.OK, "The GPU reads weights in locked RAM.")


def check_cached() -> Outcome:
    model = tiny_mixture()
    trial = Trial(model)
    half_of_experts = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name) // 2
    with logged_warnings() as warnings:
        model.set_device_map({"": 0, "model.layers.*.mlp.experts": "cpu"}, expert_cache=half_of_experts)
    release(model)  # so that only a pass through the cache gives it memory
    if mismatch := trial.mismatch():
        return _wrong(mismatch, "Pass `expert_cache=0`.")
    if not any(cache.held_bytes for cache in caches_in(model).values()):
        return Outcome(Status.UNAVAILABLE, _reason(warnings, "expert_cache"), REPORT_IT)
    no = why_the_host_waits(model)
    if no is None:
        return Outcome(Status.OK, "The GPU manages the cache of experts.")
    detail = f"The host manages the cache of experts, so steps are not replayed: {first_line(no.reason)}."
    if no == WRONG_RESULT:
        return _wrong(detail, f"{no.cure}.")
    return Outcome(Status.UNAVAILABLE, detail, LOCKING_CURE if no == RAM_IS_NOT_LOCKED else f"{no.cure}.")


def check_drafted() -> Outcome:
    model = tiny_llama()
    trial = Trial(model)
    draft = _blurred(model).to(f"cuda:{gpu_count() - 1}" if gpu_count() else "cpu")
    model.to(trial.device)
    # The default schedule would leave out a draft that is as slow as its target.
    fixed = {"num_assistant_tokens": 3, "num_assistant_tokens_schedule": "constant"}
    if mismatch := trial.mismatch(assistant_model=draft, assistant_confidence_threshold=0, **fixed):
        return _wrong(mismatch, "Generate without a draft.")
    stats = trial.output.draft_stats
    if not stats.accepted:
        return _wrong("No token of a good draft was accepted.")
    return Outcome(Status.OK, f"{stats.accepted} of {stats.drafted} tokens accepted from a draft on {draft.device}.")


def check_replayed() -> Outcome:
    outcome = _replay_over(1)
    return _replay_over(2) if outcome.status is Status.OK and gpu_count() > 1 and has_accelerate() else outcome


def _replay_over(gpus: int) -> Outcome:
    from ..generation.decoding.graphs.recording import REPLAY_DIFFERS

    model = tiny_llama()
    trial = Trial(model)
    if gpus == 1:
        model.to(trial.device)
    else:
        model.set_device_map(_split_map(model, gpus))
    passes = _note_passes(model)
    with logged_warnings() as warnings:
        mismatch = trial.mismatch(use_cuda_graph=True)
    if mismatch:
        return _wrong(mismatch, "Pass `use_cuda_graph=False`.")
    where = "On one GPU" if gpus == 1 else "On one GPU, and split over two"
    if len(passes) < NEW_TOKENS and not _about(warnings, "use_cuda_graph"):
        return Outcome(Status.OK, f"{where}.")
    reason = _reason(warnings, "use_cuda_graph")
    if REPLAY_DIFFERS in reason:
        return _wrong("A replayed graph gave other results than a real step.", GRAPH_CURE)
    if host_route.is_used_among(compute_devices(model)):
        return Outcome(
            Status.UNAVAILABLE, "One GPU is replayed, and a split with corrupt copies is not.", direct_copies.CURE
        )
    return Outcome(Status.UNAVAILABLE, reason, GRAPH_CURE)


def _split_map(model: "PreTrainedModel", gpus: int) -> dict[str, int]:
    """The layers take turns, so that each GPU sends and receives."""
    return {"": 0} | {f"model.layers.{index}": index % gpus for index in range(model.config.num_hidden_layers)}


@torch.no_grad()
def _blurred(model: "PreTrainedModel") -> "PreTrainedModel":
    """A draft that is right for most tokens, so that some are accepted and some taken back."""
    draft = copy.deepcopy(model)
    for weight in draft.parameters():
        weight.mul_(1 + 0.02 * torch.randn_like(weight))
    return draft


def _note_passes(model: "PreTrainedModel") -> list[None]:
    """A list that grows with each pass that runs the model's Python. A hook would rule replay out."""
    passes: list[None] = []
    forward = model.forward

    @functools.wraps(forward)
    def noting_forward(*args: Any, **kwargs: Any) -> Any:
        passes.append(None)
        return forward(*args, **kwargs)

    model.forward = noting_forward
    return passes


def _about(warnings: list[logging.LogRecord], option: str) -> list[str]:
    return [warning.getMessage() for warning in warnings if option in warning.getMessage()]


def _reason(warnings: list[logging.LogRecord], option: str) -> str:
    """Why `option` had no effect."""
    messages = _about(warnings, option)
    return f"{first_line(messages[0])}." if messages else f"`{option}` had no effect, and no warning says why."


def _wrong(detail: str, way_around: str = "") -> Outcome:
    return Outcome(Status.WRONG, detail, f"{way_around} {REPORT_IT}".strip())
