"""
Mends the maps of "auto" and its kin. Balancing caps each GPU's share, and a greedy fill never goes back: neither is a
reason to offload, or to leave a GPU idle.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from .blocks import OFFLOADED, ancestry, tied_parts
from .parsed_map import main_among
from .places import Place


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


def usable(free: dict[Any, Any], strategy: str) -> dict[Any, int]:
    """Without a `max_memory`, upstream's balancing leaves a tenth of a lone GPU."""
    gpus = [key for key, size in free.items() if isinstance(key, int) and size > 0]
    is_spared = len(gpus) == 1 and strategy != "sequential"
    return {key: int(size * (0.9 if is_spared and key in gpus else 1)) for key, size in free.items()}


def automatic_map(
    model: "PreTrainedModel", max_memory: dict[Any, Any], limits: dict[Any, Any], hf_quantizer: Any, **options: Any
) -> dict[str, Any]:
    """Upstream's `infer_auto_device_map` for the balanced shares in `max_memory`, mended within `limits`."""
    from ..integrations.accelerate import compute_module_sizes, infer_auto_device_map

    infer = partial(infer_auto_device_map, model, hf_quantizer=hf_quantizer, **options)
    sizes, _ = compute_module_sizes(model, hf_quantizer, only_modules=False)
    device_map = infer(max_memory)
    if lowered := _limits_of_overfull_gpus(model, device_map, limits, sizes):
        limits = limits | lowered
        device_map = infer(max_memory | {gpu: min(max_memory[gpu], limit) for gpu, limit in lowered.items()})
    device_map = with_gpus_filled(model, device_map, limits, sizes)
    return _with_first_gpu_used(model, device_map, max_memory, sizes)


def _limits_of_overfull_gpus(
    model: "PreTrainedModel", device_map: dict[str, Any], limits: dict[Any, Any], sizes: dict[str, int]
) -> dict[int, int]:
    """Upstream does not count the buffers of a module that it splits. These limits leave room for them."""
    buffers = dict(model.named_buffers())
    loads: Counter[int] = Counter()
    uncounted: Counter[int] = Counter()
    for part, place in _places_of_parts(model, device_map).items():
        if isinstance(place, int):
            loads[place] += sizes.get(part, 0)
            if part in buffers:
                uncounted[place] += sizes.get(part, 0)
    return {gpu: max(limits[gpu] - size, 0) for gpu, size in uncounted.items() if loads[gpu] > limits[gpu]}


def _with_first_gpu_used(
    model: "PreTrainedModel", device_map: dict[str, Any], shares: dict[Any, Any], sizes: dict[str, int]
) -> dict[str, Any]:
    """Where one weight is most of a model, upstream passes over a first GPU that could hold half of it."""
    first = min((gpu for gpu, share in shares.items() if isinstance(gpu, int) and share > 0), default=None)
    if first is None or first in device_map.values() or shares[first] < sizes[""] / 2:
        return device_map
    parts = _places_of_parts(model, device_map)
    groups = tied_parts(model, list(parts))
    needs = [sum(sizes.get(part, 0) for part in group) for group in groups]
    offloaded = [need for group, need in zip(groups, needs) if parts[group[0]] in OFFLOADED]
    initial_room = room = shares[first] - max(offloaded, default=0)
    for group, need in zip(groups, needs):
        if need <= room:
            parts |= dict.fromkeys(group, first)
            room -= need
        elif not offloaded:
            break  # between two GPUs, a gap would be one more crossing
    return _merged(model, parts) if room < initial_room else device_map


def with_gpus_filled(
    model: "PreTrainedModel", device_map: dict[str, Any], memory: dict[Any, Any], sizes: dict[str, int]
) -> Any:
    """Takes offloaded parts back, in order, while some GPU has room in `memory` for the next."""
    free = Counter({gpu: size for gpu, size in memory.items() if isinstance(gpu, int) and size > 0})
    if not free or not any(place in OFFLOADED for place in device_map.values()):
        return device_map
    parts = _places_of_parts(model, device_map)
    for part, place in parts.items():
        if place in free:
            free[place] -= sizes.get(part, 0)
    groups = tied_parts(model, [part for part, place in parts.items() if place in OFFLOADED])
    needs = [sum(sizes.get(part, 0) for part in group) for group in groups]
    used = [place for place in parts.values() if place in free]
    # While anything is offloaded, the first GPU in use needs room to load it.
    gpus = _placed(needs, free.copy(), used, reserve=0)
    if len(gpus) < len(needs):
        gpus = _placed(needs, free, used, reserve=max(needs))
    if not any(needs[: len(gpus)]):
        return device_map
    parts |= {part: gpu for group, gpu in zip(groups, gpus) for part in group}
    return _merged(model, parts)


def _placed(needs: list[int], free: Counter[int], used: list[int], reserve: int) -> list[int]:
    """A GPU for each of `needs`, until one finds no room. The main GPU keeps `reserve` bytes free."""
    gpus: list[int] = []
    in_use = set(used)
    last = used[-1] if used else None
    for need in needs:
        main = int(main_among(in_use)) if in_use else max(free)
        # A GPU before the main one would take its role.
        roomy = [gpu for gpu in free if free[gpu] >= need + (reserve if gpu <= main else 0)]
        if not roomy:
            break
        # No new crossing if it can be helped, and the first GPU last: "balanced_low_0" spares it.
        chosen = last if last is not None and last in roomy else max(roomy)
        free[chosen] -= need
        gpus.append(chosen)
        in_use.add(chosen)
        last = chosen
    return gpus


def _places_of_parts(model: "PreTrainedModel", device_map: dict[str, Any]) -> dict[str, Any]:
    """The same map, with the finest entries that cut no block."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return {part: place for entry, place in device_map.items() for part in _parts(model, entry, modules.get(entry))}


def _merged(model: nn.Module, parts: dict[str, Place]) -> dict[str, Place]:
    """
    One entry for a module whose parts are together, since only a module's hook can offload its own weights.

    It gives what accelerate's `clean_device_map` does, which reads the whole map once for each entry.
    """
    if len(set(parts.values())) == 1:
        return {"": next(iter(parts.values()))}
    if getattr(model, "_no_placement_params", None) is not None:  # a module's entry would place them too
        return parts
    places_in: dict[str, list[Place]] = defaultdict(list)
    for part, place in parts.items():
        for ancestor in ancestry(part):
            places_in[ancestor].append(place)
    together = {name for name, places in places_in.items() if len(places) > 1 and len(set(places)) == 1}

    single: dict[str, Place] = {}
    merged: dict[str, Place] = {}
    for part, place in parts.items():
        if modules := [ancestor for ancestor in ancestry(part) if ancestor in together]:
            merged[modules[-1]] = place
        else:
            single[part] = place
    return single | merged


def _parts(model: "PreTrainedModel", name: str, module: Any) -> Iterator[str]:
    if (
        not isinstance(module, nn.Module)
        or not module._modules
        or type(module).__name__ in (model._no_split_modules or ())
    ):
        yield name
        return
    for leaf, part in (module._parameters | module._modules | module._buffers).items():
        if part is not None:
            yield from _parts(model, f"{name}.{leaf}".lstrip("."), part)
