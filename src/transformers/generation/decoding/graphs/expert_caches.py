"""A graph reads and fills the slots of a cache of experts with no Python. So each step does that Python's part."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from ....placement.expert_cache.attachment import caches_in
from ....placement.expert_cache.stacked import StackedCache
from ....placement.offload import watching


class ExpertCaches:
    """Those of one model, in one call."""

    def __init__(self, model: nn.Module) -> None:
        self._caches = {module: cache for module, cache in caches_in(model).items() if isinstance(cache, StackedCache)}
        self._turns = list(dict.fromkeys(cache.turns for cache in self._caches.values()))
        self._prepared_at: object = None
        self._whereabouts: list[Hashable] | None = None
        # Whether the slots or the experts have left the place where this call's graphs read them
        self.have_moved = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """No other thread uses the slots in here, and none of them is stale."""
        with ExitStack() as stack:
            for turns in self._turns:
                stack.enter_context(turns.take_for_replayed_step())
            try:
                if (moment := watching.moment()) != self._prepared_at:
                    self._prepare()
                    self._prepared_at = moment
                yield
            except BaseException:
                for cache in self._caches.values():
                    cache.distrust()
                raise

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For the trials of a step that has been counted."""
        with ExitStack() as stack:
            for turns in self._turns:
                stack.enter_context(turns.tally.uncounted())
            yield

    def _prepare(self) -> None:
        for module, cache in self._caches.items():
            cache.prepare(module)
        whereabouts = [cache.whereabouts(module) for module, cache in self._caches.items()]
        self.have_moved |= self._whereabouts not in (None, whereabouts)
        self._whereabouts = whereabouts
