"""The cache of experts in a plan: how large it is, and how much of a token's experts it is taken to have."""

from ..placement.blocks import OFFLOADED, entry_for
from ..placement.expert_cache.sizing import require_one_token, smallest_size
from ..placement.parsed_map import DeviceMap
from ..placement.places import Place
from ..placement.sizes import format_size
from .arranging import Arrangement, Arranger, Budgets
from .footprint import Footprint
from .usage import Layout
from .workload import Workload


def in_place_of_whole_layers(best: Arrangement, arranger: Arranger, budgets: Budgets) -> tuple[Arrangement, int]:
    """
    The arrangement with the main GPU's experts in RAM too, and the bytes of the cache that takes their room.

    It is `best` and 0 unless `best` offloads experts already, the RAM holds all, and a token then fetches less.
    """
    target = arranger.target
    workload = best.workload
    before = Layout(target, DeviceMap.of(best.device_map))
    if not isinstance(before.main, int) or not before.cached_layers or "disk" in before.places.values():
        return best, 0

    holders = {entry_for(layer.path, target.offloading.experts) for layer in target.expert_layers}
    leaving = [path for path in target.offloading.experts if path in holders]
    device_map = best.device_map | {path: "cpu" for path in leaving if before.device_map.place_of(path) == before.main}
    after = Layout(target, DeviceMap.of(device_map))
    free = _room_for_a_cache(best._replace(device_map=device_map), arranger, budgets)

    size = min(free[after.main], sum(layer.experts * layer.expert_size for layer in after.cached_layers))
    if free["cpu"] < 0 or size < smallest_size(after.cached_layers):
        return best, 0
    if after.fetched(workload, size)["cpu"] >= before.fetched(workload)["cpu"]:
        return best, 0
    return best._replace(device_map=device_map), size


def with_cache_of(
    size: int, best: Arrangement, arranger: Arranger, budgets: Budgets, workload: Workload
) -> Arrangement:
    """For a size that the user has chosen. Whole layers get what it leaves."""
    main = DeviceMap.of(best.device_map).main
    reserved = size
    while True:
        arrangement = arranger.best({**budgets, main: max(budgets[main] - reserved, 0)}, workload)
        if arrangement is None or DeviceMap.of(arrangement.device_map).main != main:
            raise ValueError(f"`expert_cache` is {format_size(size)}, and leaves too little for the model.")
        lacking = size - _room_for_a_cache(arrangement, arranger, budgets)[main]
        if lacking <= 0:
            return arrangement
        reserved += max(lacking, reserved - size)


def _room_for_a_cache(arrangement: Arrangement, arranger: Arranger, budgets: Budgets) -> dict[Place, int]:
    """The bytes that are left on each device that the target uses."""
    usages = Layout(arranger.target, DeviceMap.of(arrangement.device_map)).usage(arrangement.workload, is_cached=True)
    free = {place: budgets.get(place, 0) - usage.total for place, usage in usages.items()}
    if arrangement.draft_device in free:
        free[arrangement.draft_device] -= arranger.draft_need(arrangement.workload)
    return free


def usable_size(size: int, target: Footprint, device_map: DeviceMap) -> int:
    """0 if the map has no use for a cache. It raises for one that is too small."""
    layers = Layout(target, device_map).cached_layers if size and device_map.main not in OFFLOADED else []
    require_one_token(size, layers)
    return size if layers else 0
