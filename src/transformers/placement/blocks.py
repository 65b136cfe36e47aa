"""The blocks of a model that should stay on one device, and what a device map does to them."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from torch import nn

from .places import canonical


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


OFFLOADED = ("cpu", "disk")
TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "num_selected_experts", "top_k")


def ancestry(name: str) -> Iterator[str]:
    """`a.b`, then `a`, then the model itself."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def entry_for(name: str, device_map: Mapping[str, Any]) -> str | None:
    """The most specific entry that covers the module or weight `name`."""
    return next((entry for entry in ancestry(name) if entry in device_map), None)


def tied_groups(model: nn.Module) -> list[list[str]]:
    """The names of each tied weight, its source first."""
    groups: dict[str, list[str]] = {}
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        groups.setdefault(source, [source]).append(target)
    return list(groups.values())


def tied_parts(model: nn.Module, parts: list[str]) -> list[list[str]]:
    """`parts` in groups that must stay together, since they share weights. Both keep the order of `parts`."""
    group_of = {part: [part] for part in parts}
    for names in tied_groups(model):
        holders = [part for name in names if (part := entry_for(name, group_of)) is not None]
        for one, other in pairwise(holders):
            smaller, larger = sorted((group_of[one], group_of[other]), key=len)
            if smaller is not larger:
                larger.extend(smaller)
                group_of.update(dict.fromkeys(smaller, larger))

    by_leader: dict[str, list[str]] = {}
    for part in parts:
        by_leader.setdefault(group_of[part][0], []).append(part)
    return list(by_leader.values())


def routed_experts_in(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that hold a layer's experts, of which a token uses a few."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        holds_experts = name.endswith(".experts") or type(module).__name__.endswith("Experts")
        if holds_experts and "shared" not in name.rpartition(".")[2] and entry_for(name, found) is None:
            found[name] = module
    return found


def top_k_of(model: "PreTrainedModel", experts: str) -> int:
    """To how many of the experts at this path a token goes."""
    block = model.get_submodule(experts.rpartition(".")[0])
    holders = [model.config.get_text_config(decoder=True), block]
    values = (getattr(holder, name, None) for name in TOP_K for holder in holders)
    # NLLB-MoE and Switch Transformers tell it only by the class of their router.
    by_router = 1 if "Top1" in type(getattr(block, "router", None)).__name__ else 2
    return next((value for value in values if isinstance(value, int)), by_router)


def cut_blocks(model: nn.Module, device_map: Mapping[str, Any]) -> dict[str, nn.Module]:
    """The outermost modules of a `_no_split_modules` class whose weights `device_map` sends to several places."""
    classes, experts = getattr(model, "_no_split_modules", None) or (), routed_experts_in(model)
    cut: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if name and type(module).__name__ in classes and entry_for(name, cut) is None:
            entries = {weight: entry_for(weight, device_map) for weight, _ in module.named_parameters(prefix=name)}
            places = {weight: canonical(device_map[entry]) for weight, entry in entries.items() if entry is not None}
            # To offload the experts alone is the best that can be done, and no cut.
            if len({at for weight, at in places.items() if at not in OFFLOADED or not entry_for(weight, experts)}) > 1:
                cut[name] = module
    return cut
