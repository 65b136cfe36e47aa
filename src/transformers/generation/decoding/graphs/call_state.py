"""What one call knows about the graphs of the current static cache."""

from collections import Counter
from typing import NamedTuple

import torch

from .buffers import BufferSpec, GraphKey, Step, StepInputs
from .graph_cache import MAX_GRAPHS
from .obstacles import NotReplayable
from .recording import Recording


# So many graph keys for one number of tokens show that the inputs change shape as the text grows.
MAX_KEYS_PER_COUNT = 4


class LoadedStep(NamedTuple):
    """A step whose inputs are in the buffers of its recording."""

    inputs: StepInputs
    recording: Recording


class CallState:
    def __init__(self) -> None:
        self._seen_keys: set[GraphKey] = set()
        self._keys_per_count = Counter[int]()
        self._recorded_keys: set[GraphKey] = set()
        self._last_written: dict[BufferSpec, torch.Tensor] = {}
        # By the number of tokens: a trusted step with tables, and the buffer for its ids
        self._reusable: dict[int, tuple[LoadedStep, torch.Tensor]] = {}
        self._kept_alive: dict[GraphKey, list[torch.UntypedStorage | None]] = {}

    def clear(self) -> None:
        """For when the static cache goes, or the call ends."""
        self._seen_keys.clear()
        self._keys_per_count.clear()
        self._recorded_keys.clear()
        self._last_written.clear()
        self._reusable.clear()
        self._kept_alive.clear()

    def is_worth_recording(self, key: GraphKey, count: int) -> bool:
        """Notes a step that has no graph. It gets one when its key comes again: those of the last rounds come once."""
        if key in self._seen_keys:
            return len(self._recorded_keys) < MAX_GRAPHS
        self._seen_keys.add(key)
        self._keys_per_count[count] += 1
        if self._keys_per_count[count] == MAX_KEYS_PER_COUNT:
            raise NotReplayable("its inputs change shape as the text grows")
        return False

    def has_recorded(self, key: GraphKey) -> bool:
        """Whether the graph is from this call, and not from an earlier one."""
        return key in self._recorded_keys

    def note_recorded(self, key: GraphKey) -> None:
        self._recorded_keys.add(key)
        # An old recording may have made way, and its buffers with it.
        self._last_written.clear()
        self._reusable.clear()

    def note_stale(self, key: GraphKey) -> None:
        """The graph of an earlier call has been dropped. The next step with its key is recorded."""
        self._seen_keys.add(key)
        self._last_written.clear()

    def keep_alive(self, key: GraphKey, storages: list[torch.UntypedStorage | None]) -> None:
        """Keeps what a trusted graph reads allocated until the call ends, whatever becomes of the model."""
        self._kept_alive[key] = storages

    def load(self, inputs: StepInputs, recording: Recording, count: int, step_end: int) -> LoadedStep:
        """Writes the inputs of a step of `count` tokens into the buffers of `recording`."""
        inputs.write(recording.buffers, self._last_written, step_end)
        loaded = LoadedStep(inputs, recording)
        if recording.is_trusted and inputs.step.tables is not None:
            self._reusable[count] = (loaded, inputs.ids_buffer(recording.buffers))
        return loaded

    def load_ids_only(self, step: Step, count: int) -> LoadedStep | None:
        """The fast path, for a step that differs from a loaded one only in its ids. Returns None for any other."""
        if count not in self._reusable:
            return None
        loaded, ids_buffer = self._reusable[count]
        earlier = loaded.inputs.step
        if earlier.inputs is not step.inputs or earlier.overrides != step.overrides:
            return None
        ids_buffer.copy_(step.ids)
        return loaded
