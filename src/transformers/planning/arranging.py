"""Searches for the best way to place a target and its draft, and for the chunk of a prompt that it needs."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..placement.blocks import OFFLOADED
from ..placement.places import Place
from .chunking import may_chunk_unasked, with_smaller_chunks
from .footprint import Footprint
from .memory import gpus_in
from .packing import Packer
from .workload import Workload


Budgets = Mapping[Place, int]
# Beside offloaded weights, a prompt's pass gets this share of a GPU, as all that it takes pushes more of them off.
# To that end a chunk is no shorter than this, as each chunk fetches them again.
WORKING_SHARE = 1 / 4
SHORTEST_OFFLOADED_CHUNK = 512


class Arrangement(NamedTuple):
    device_map: dict[str, Place]
    draft_device: Place | None
    workload: Workload  # with the chunk that the arrangement is for

    @property
    def is_on_gpus(self) -> bool:
        """Whether the target is."""
        return set(self.device_map.values()).isdisjoint(OFFLOADED)


Way = Callable[[Budgets, Workload], Arrangement | None]


class Arranger:
    def __init__(self, target: Footprint, draft: Footprint | None) -> None:
        self.target = target
        self.draft = draft
        self._packers: dict[tuple[Footprint, Workload], Packer] = {}
        # From the best to the worst. A draft never pushes a target off the GPUs that fits there without it.
        self.ways: list[Way] = [self.all_on_gpus, self.draft_on_cpu, self.offloaded, self.on_cpu]

    def best(self, budgets: Budgets, workload: Workload) -> Arrangement | None:
        """The best way that fits in any chunk, in the longest chunk that it fits in."""
        for way in self.ways:
            workloads = self.choices(workload)
            if way == self.offloaded:
                workloads = self._without_greedy_passes(budgets, workloads)
            if arrangement := first_that_fits(way, budgets, workloads):
                return arrangement
        return None

    def fits(self, budgets: Budgets, workload: Workload, ways: list[Way] | None = None) -> bool:
        """Whether there is an arrangement in the shortest chunk, which is quicker to tell than the best."""
        if self.target.weights_and_cache(workload) > sum(budgets.values()):  # which needs no trace
            return False
        smallest = self.choices(workload)[-1]
        return any(way(budgets, smallest) for way in ways or self.ways)

    def choices(self, workload: Workload) -> list[Workload]:
        """`workload`, and then in shorter and shorter chunks if the user has left that open."""
        if workload.prefill_chunk_size is None and may_chunk_unasked(self.target):
            return [workload, *with_smaller_chunks(self.target, workload)]
        return [workload]

    def target_need(self, workload: Workload) -> int:
        """The bytes that it takes on one device."""
        return self._packer(self.target, workload).whole

    def fetches_dense_weights(self, arrangement: Arrangement) -> bool:
        return self._packer(self.target, arrangement.workload).fetches_dense_weights(arrangement.device_map)

    def draft_need(self, workload: Workload) -> int:
        return 0 if self.draft is None else self._packer(self.draft, workload.for_draft).whole

    def all_on_gpus(self, budgets: Budgets, workload: Workload) -> Arrangement | None:
        pack = self._packer(self.target, workload).on_gpus
        hosts = self._gpus_for_draft(budgets, workload)
        for gpu in hosts:  # a GPU of its own
            if device_map := pack({**budgets, gpu: 0}):
                return Arrangement(device_map, gpu, workload)
        return self._beside_draft(pack, hosts, budgets, workload)

    def draft_on_cpu(self, budgets: Budgets, workload: Workload) -> Arrangement | None:
        if self.draft is None:
            return None
        return self._beside_draft(self._packer(self.target, workload).on_gpus, ["cpu"], budgets, workload)

    def offloaded(self, budgets: Budgets, workload: Workload) -> Arrangement | None:
        """A block of drafted tokens fetches dense weights once, which repays the draft's room on a GPU."""
        packer = self._packer(self.target, workload)
        gpus = self._gpus_for_draft(budgets, workload)
        on_cpu = self._beside_draft(packer.with_offload, ["cpu"], budgets, workload)
        if self.draft is None or (on_cpu and not packer.fetches_dense_weights(on_cpu.device_map)):
            return on_cpu
        return self._beside_draft(packer.with_offload, gpus, budgets, workload) or on_cpu

    def on_cpu(self, budgets: Budgets, workload: Workload) -> Arrangement | None:
        hosts = [*self._gpus_for_draft(budgets, workload), "cpu"]
        return self._beside_draft(self._packer(self.target, workload).on_cpu, hosts, budgets, workload)

    def _beside_draft(
        self,
        pack: Callable[[Budgets], dict[str, Place] | None],
        hosts: list[Place],
        budgets: Budgets,
        workload: Workload,
    ) -> Arrangement | None:
        """Puts the draft on the first of `hosts` where it leaves `pack` enough for the target."""
        if self.draft is None:
            device_map = pack(budgets)
            return Arrangement(device_map, None, workload) if device_map else None
        for host in hosts:
            left = budgets.get(host, 0) - self.draft_need(workload)
            if left >= 0 and (device_map := pack({**budgets, host: left})):
                return Arrangement(device_map, host, workload)
        return None

    def _gpus_for_draft(self, budgets: Budgets, workload: Workload) -> list[Place]:
        """The smallest and the last first, which the target wants least."""
        if self.draft is None:
            return []
        gpus = [gpu for gpu in reversed(gpus_in(budgets)) if budgets[gpu] >= self.draft_need(workload)]
        return sorted(gpus, key=budgets.__getitem__)

    def _without_greedy_passes(self, budgets: Budgets, workloads: list[Workload]) -> list[Workload]:
        allowed = WORKING_SHARE * max((budgets[gpu] for gpu in gpus_in(budgets)), default=0)
        while len(workloads) > 1 and (workloads[1].prefill_chunk_size or 0) >= SHORTEST_OFFLOADED_CHUNK:
            if not allowed or max(need.working for need in self.target.needs(workloads[0])) <= allowed:
                break
            workloads = workloads[1:]
        return workloads

    def _packer(self, model: Footprint, workload: Workload) -> Packer:
        if (model, workload) not in self._packers:
            self._packers[model, workload] = Packer(model, workload)
        return self._packers[model, workload]


def first_that_fits(way: Way, budgets: Budgets, workloads: list[Workload]) -> Arrangement | None:
    """Each of `workloads` after the first takes less room than the one before it."""
    if not workloads:
        return None
    if arrangement := way(budgets, workloads[0]):
        return arrangement
    if way(budgets, workloads[-1]) is None:
        return None
    index = bisect_left(workloads, True, key=lambda workload: way(budgets, workload) is not None)
    return way(budgets, workloads[index])
