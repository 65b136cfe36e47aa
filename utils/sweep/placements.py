"""The placements of the sweep, as arguments of `from_pretrained`."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


GPUS = 4


def _entries(model: Any, name: str, module: nn.Module, cut_blocks: bool, in_block: bool = False) -> Iterator[str]:
    is_block = bool(name) and type(module).__name__ in model._no_split_modules
    if in_block or not module._modules or (is_block and not cut_blocks):
        yield name
        return
    prefix = f"{name}." if name else ""
    yield from (prefix + own for own, tensor in (module._parameters | module._buffers).items() if tensor is not None)
    for child_name, child in module._modules.items():
        if child is not None:
            yield from _entries(model, prefix + child_name, child, cut_blocks, in_block=is_block)


def _round_robin(model: Any, cut_blocks: bool) -> dict[str, Any]:
    entries = _entries(model, "", model, cut_blocks)
    return {"device_map": {entry: index % GPUS for index, entry in enumerate(entries)}}


def _memory(model: Any, shares: list[float]) -> dict[Any, int]:
    """Each GPU gets a share of the model, and the first also the room that "auto" keeps for the largest part."""
    sizes = {name: weight.nbytes for name, weight in [*model.named_parameters(), *model.named_buffers()]}
    parts = _entries(model, "", model, cut_blocks=False)
    largest = max(sum(size for name, size in sizes.items() if f"{name}.".startswith(f"{part}.")) for part in parts)
    return {gpu: int(share * sum(sizes.values())) + largest * (gpu == 0) for gpu, share in enumerate(shares)}


def _auto(model: Any, shares: list[float], last_resort: dict[Any, int]) -> dict[str, Any]:
    """The least memory under which the model is not simply all in one place."""
    from transformers.integrations.accelerate import infer_auto_device_map

    for scale in (1, 1.5, 2, 3, 4.5, 7):
        memory = _memory(model, [scale * share for share in shares]) | last_resort
        if len(set(infer_auto_device_map(model, dict(memory), model._no_split_modules).values())) > 1:
            break
    return {"device_map": "auto", "max_memory": memory}


def _all_offloaded(model: Any) -> dict[str, Any]:
    """Accelerate only offloads if some entry is on a GPU, so the smallest with weights is."""
    entries = list(_entries(model, "", model, cut_blocks=False))
    smallest = min(model.named_parameters(), key=lambda weight: weight[1].numel())[0]
    return {"device_map": {entry: 0 if f"{smallest}.".startswith(f"{entry}.") else "cpu" for entry in entries}}


def _cached(model: Any) -> dict[str, Any]:
    """Each layer has one slot more than a token needs. A model without experts gets no arguments."""
    from transformers.placement.expert_cache.layers import expert_layers

    if not (layers := expert_layers(model)):
        return {}
    size = sum((layer.top_k + 1) * layer.expert_size for layer in layers)
    return {"device_map": {"": 0} | {layer.path: "cpu" for layer in layers}, "expert_cache": size}


PLACEMENTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "auto": lambda model: _auto(model, [0.15, 0.3, 0.3], last_resort={3: 2**30}),
    "offload": lambda model: _auto(model, [0.1, 0.05], last_resort={"cpu": 2**30}),
    "all-offloaded": _all_offloaded,
    "cuts": lambda model: _round_robin(model, cut_blocks=False),
    "blocks": lambda model: _round_robin(model, cut_blocks=True),
    "cpu-inputs": lambda model: {"device_map": {"": 1}},
    "moved": lambda model: _auto(model, [0.1, 0.05], last_resort={"cpu": 2**30}),
    "cached": _cached,
}
# Where the inputs are, if not on GPU 0.
INPUT_DEVICES = {"all-offloaded": "cpu", "cuts": "cuda:2", "blocks": "cpu", "cpu-inputs": "cpu"}
TITLES = {
    "auto": '`device_map="auto"` over up to 4 GPUs',
    "offload": "The same over 2 GPUs, with CPU offload",
    "all-offloaded": "All but one part offloaded to the CPU",
    "cuts": "Every cut that `_no_split_modules` allows",
    "blocks": "Blocks cut between their children",
    "cpu-inputs": "One GPU, inputs on the CPU",
    "moved": "Moved by `set_device_map` from CPU offload to disk to a split",
    "cached": "Experts in RAM, with a cache",
}
