"""Whether a plan pins and replays. The machine that loads it checks that again."""

from dataclasses import replace

import torch

from ..generation.decoding.capabilities.model_names import Quirk, has_quirk
from ..generation.decoding.graphs.obstacles import NO_STATIC_CACHE, ON_NO_GPU, obstacle_in_architecture
from ..generation.utils import GenerationMixin
from ..placement.blocks import OFFLOADED
from ..placement.parsed_map import DeviceMap
from ..placement.refusals import NO_CURE_NEEDED, No
from .arranging import Arrangement, Arranger, Budgets
from .footprint import Footprint
from .workload import Workload


NO_ROOM = No(
    "its static cache and its graphs would push weights off the GPUs, or onto the disk",
    "Plan for a shorter `max_length`",
)


def with_replay(
    plain: Arrangement, arranger: Arranger, budgets: Budgets, asked: Workload, may_pin: bool
) -> Arrangement | No:
    """The arrangement with room for replay too, or why `plain` stays."""
    if no := _against_the_model(arranger.target, asked) or _against_the_map(plain, may_pin):
        return no
    replayed = arranger.best(budgets, replace(asked, is_replayed=True))
    if replayed is None or _against_the_map(replayed, may_pin) or replayed.is_on_gpus != plain.is_on_gpus:
        return NO_ROOM
    if replayed.draft_device == "cpu" and plain.draft_device != "cpu":
        return NO_ROOM
    if arranger.fetches_dense_weights(replayed) and not arranger.fetches_dense_weights(plain):
        return NO_ROOM
    return replayed


def against_pinning(target: Footprint) -> No | None:
    """Why a plan does not pin unless it is told to."""
    if target.empty.quantization.spares_offloaded:
        reason = (
            "`llm_int8_enable_fp32_cpu_offload` asks for unquantized weights in RAM, and pinned ones are quantized"
        )
        return No(reason, "Leave that setting out")
    return None


def has_only_cuda_gpus() -> bool:
    """A machine with no accelerator plans for another, which is taken to have CUDA."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is None or accelerator.type == "cuda"


def _against_the_model(target: Footprint, workload: Workload) -> No | None:
    model = target.model
    if not model.can_generate():
        return No("the model does not generate", NO_CURE_NEEDED)
    if not isinstance(model, GenerationMixin):
        return No("it has a decoding loop of its own", NO_CURE_NEEDED)
    if workload.num_beams > 1:
        return No("only greedy and sampled decoding are replayed, not beams", "Plan with `num_beams=1`")
    if has_quirk(model, Quirk.NO_BLOCK_STEPS) or not model._supports_default_dynamic_cache():
        return NO_STATIC_CACHE
    if target.empty.quantization.settings.get("load_in_8bit"):
        return No("bitsandbytes' 8-bit layers make the host wait in each step", "Load it in 4 bits")
    return obstacle_in_architecture(model)


def _against_the_map(arrangement: Arrangement, may_pin: bool) -> No | None:
    places = set(arrangement.device_map.values())
    if not isinstance(DeviceMap.of(arrangement.device_map).main, int) or not has_only_cuda_gpus():
        return ON_NO_GPU
    if "disk" in places:
        return No("some weights are on disk", "Quantize the model, or give it more RAM")
    if not may_pin and not places.isdisjoint(OFFLOADED):
        return No("its offloaded weights are not pinned", "Allow pinning, or quantize the model so that it fits")
    return None
