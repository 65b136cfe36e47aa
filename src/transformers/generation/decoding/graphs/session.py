"""
Replay for one model in one call. `_step` is the whole algorithm.

No graph gives a step's result before it has equalled a real step of the same call.
"""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ....placement.hooks import compute_devices
from . import one_copy
from .buffers import Layout, Step
from .expert_caches import ExpertCaches
from .failure import Failure, room_per_token
from .fingerprint import Fingerprint, fingerprint
from .mirror import Loan, halves, has_keys
from .obstacles import NotReplayable, masks_by_window, warn
from .recording import REPLAY_DIFFERS, Recording
from .shelf import MAX_GRAPHS, Shelf, capacity_for
from .slowdowns import slowdown


# So many kinds of input for one number of tokens show that the inputs change shape as the text grows.
MAX_LAYOUTS = 4


class Replay:
    def __init__(self, model: Any, shelf: Shelf, max_positions: int, max_length: int) -> None:
        self._model, self._shelf, self._max_positions, self._max_length = model, shelf, max_positions, max_length
        self.is_on, self._is_torn = True, False
        self._gpus = sorted(compute_devices(model), key=lambda gpu: (gpu != model.device, gpu.index))
        self._parameters = inspect.signature(model.forward).parameters
        self._expert_caches = ExpertCaches(model)
        self._loan: Loan | None = None
        self._release: Any = None
        self._layers: list[Any] = []  # of the call's cache, which may be views of the mirror
        self._judged: set[tuple[int, int]] = set()  # the counts and capacities at which replay pays
        self._attempt: tuple[Any, list[float]] | None = None  # the cache's layout, and the room for its mirror
        self._forget_mirror()

    def prefill(self, cache: Any, plain: Callable[[], Any]) -> Any:
        """Runs `plain`, the prompt's pass. Its keys go into the mirror of an earlier call, if there is one."""
        self._unshare()
        if self._release is None and not self._take_shelf():
            return plain()
        return self._run_plain(cache, plain)

    def step(self, cache: Any, count: int, length: int, describe: Callable[[], Step], plain: Callable[[], Any]) -> Any:
        """Feeds the last `count` of `length` tokens. `plain` would do so without replay."""
        with self._expert_caches.step():
            return self._step(cache, count, length, describe, plain)

    def _step(
        self, cache: Any, count: int, length: int, describe: Callable[[], Step], plain: Callable[[], Any]
    ) -> Any:
        try:
            loan = self._borrow(cache, count, self._max_length - length)
            layout, recording = self._load(describe(), loan, count)
            if recording is not None and recording.is_recorded and not recording.is_trusted:
                if (outputs := self._check(layout, recording, loan, count)) is not None:
                    return outputs
                recording = self._load(layout.step, loan, count)[1] if self.is_on else None  # to record it anew
        except Exception as error:
            self._give_up(error)
            recording = None
        if recording is not None and recording.is_trusted:
            return self._play(loan, recording, count)
        self.give_back()
        if recording is None:
            return self._run_plain(cache, plain)
        return self._record(layout, recording, loan, count, plain)

    def step_without_graph(self, cache: Any, plain: Callable[[], Any]) -> Any:
        """For a shape that is not worth a graph."""
        self.give_back()
        return self._run_plain(cache, plain)

    def give_back(self, copies_back: bool = True) -> None:
        """Makes the call's cache its own again."""
        loan, self._loan = self._loan, None
        if loan is not None:
            was_torn, self._is_torn = self._is_torn, True
            loan.end(copies_back)
            self._is_torn = was_torn

    def close(self, keeps_cache: bool) -> bool:
        """Returns whether the cache is whole. An interrupt inside a replay can tear recurrent states."""
        self.is_on = False
        try:
            self.give_back(keeps_cache)
        finally:
            if keeps_cache:
                self._unshare()
        if self._release is not None:
            self._release()
        self._layers = []
        self._forget_mirror()
        return not self._is_torn

    def _take_shelf(self) -> bool:
        if not self._shelf.in_use.acquire(blocking=False):
            return False
        self._release = weakref.finalize(self, self._shelf.in_use.release)
        for recording in self._shelf.recordings.values():
            recording.distrust()
        return True

    def _run_plain(self, cache: Any, plain: Callable[[], Any]) -> Any:
        """Each layer's keys move into the mirror as soon as the pass has made them."""
        if not self.is_on or self._shelf.mirror is None:
            return plain()
        half, _ = halves(cache)
        self._layers = getattr(half, "layers", [])
        with one_copy.after_each_update(half, self._share):
            return plain()

    def _share(self, index: int) -> None:
        layer, mirror = self._layers[index], self._shelf.mirror
        if mirror is None or not one_copy.can_share(layer):
            return
        if index < len(mirror.layers) and one_copy.fits(layer, mirror.layers[index]):
            one_copy.share(layer, mirror.layers[index])
        else:  # the next step would replace it anyway
            self._forget_mirror()
            self._shelf.clear()

    def _unshare(self) -> None:
        """Gives the call's cache a copy of what it has in the mirror. Where that fails, it keeps the mirror's own."""
        if not self._layers or self._shelf.mirror is None:
            return
        try:
            for layer, twin in zip(self._layers, self._shelf.mirror.layers):
                one_copy.unshare(layer, twin)
        except BaseException as error:
            self._forget_mirror()
            self._shelf.clear()
            if not isinstance(error, torch.OutOfMemoryError):
                raise

    def _borrow(self, cache: Any, count: int, left: int) -> Loan:
        if self._release is None and not self._take_shelf():
            raise NotReplayable("its graphs are in use by another thread or an outer call")
        loan = self._loan
        if loan is None or loan.mirror is None or loan.length + count > loan.mirror.capacity:
            self.give_back()
            loan = self._loan = Loan(cache)
            self._layers = loan.layers
            self._fit_mirror(loan, count, left)
        self._require_gain(loan, count, self._shelf.mirror.capacity)
        return loan

    def _fit_mirror(self, loan: Loan, count: int, left: int) -> None:
        end = loan.length + count
        if end > self._max_positions:
            raise NotReplayable(f"the text has passed its {self._max_positions} positions")
        if any(getattr(layer, "is_sliding", False) for layer in loan.layers) and not masks_by_window(self._model):
            raise NotReplayable("it leaves its sliding window to a cache that counts in Python")
        capacity = capacity_for(end, end + left, self._max_positions)
        cross_length = self._cross_length(loan)
        if self._attempt is None:
            self._attempt = loan.layout(), room_per_token(self._gpus, capacity)
            failure = self._shelf.failure
            if failure is not None and failure.would_recur(fingerprint(self._model), *self._attempt):
                raise NotReplayable(failure.reason)
            self._shelf.failure = None
        if not self._shelf.fits(loan, end, capacity, cross_length) or self._is_too_long(loan, count, capacity):
            self._require_gain(loan, count, capacity)
            self._forget_mirror()
            self._shelf.build(loan, capacity, cross_length)
            self._shelf.watch(self._model.parameters())

    def _is_too_long(self, loan: Loan, count: int, capacity: int) -> bool:
        """Whether the mirror of an earlier, longer call would make replay lose, where one of `capacity` may not."""
        kept = self._shelf.mirror.capacity
        if kept <= capacity or self._judged:
            return False
        return slowdown(self._model, loan, count, kept) is not None

    def _require_gain(self, loan: Loan, count: int, capacity: int) -> None:
        if (count, capacity) not in self._judged:
            if reason := slowdown(self._model, loan, count, capacity):
                raise NotReplayable(reason)
            self._judged.add((count, capacity))

    def _load(self, step: Step, loan: Loan, count: int) -> tuple[Any, Any]:
        """Finds the step's recording, if it gets one, and puts the cache and the inputs where that reads them."""
        inputs, overrides, recording, ids = self._ready.get(count, (None, None, None, None))
        if inputs is step.inputs and overrides == step.overrides and loan.mirror is not None:
            ids.copy_(step.ids)
            return None, recording
        layout = Layout(step, loan.cache, self._shelf.mirror, step.mask_name in self._parameters)
        if (recording := self._shelf.recordings.get(layout.key) or self._new_recording(layout, count)) is not None:
            if loan.mirror is None:
                loan.fill(self._shelf.mirror)
            layout.write(recording.buffers, self._written, loan.length + count)
            if recording.is_trusted and step.tables is not None:
                self._ready[count] = step.inputs, step.overrides, recording, layout.ids_buffer(recording.buffers)
        return layout, recording

    def _new_recording(self, layout: Layout, count: int) -> Recording | None:
        """Only when a call meets a shape again. Those of its last rounds come once."""
        if layout.key not in self._met:
            self._met.add(layout.key)
            self._layouts[count] += 1
            if self._layouts[count] == MAX_LAYOUTS:
                raise NotReplayable("its inputs change shape as the text grows")
            return None
        if len(self._new) == MAX_GRAPHS:
            return None
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else self._model.dtype
        return Recording(self._shelf.mirror, layout.buffers(self._shelf.buffers), dtype)

    def _check(self, layout: Layout, recording: Recording, loan: Loan, count: int) -> Any:
        """Holds a graph to a real step, and returns the step's outputs. None if it was stale and no step was taken."""
        mirror, columns = self._shelf.mirror, slice(loan.length, loan.length + count)
        before = fingerprint(self._model, mirror.cache)
        if self._addresses(before) != recording.addresses:
            self._discard(layout, "its weights moved in the middle of a call")
            return None
        start_over = mirror.bookmark(columns)
        is_taken = False
        try:
            real = recording.run_for_real(self._model, layout, columns)
            # Such a step has to stand, as a second one would move that state once too often.
            state = before.first_difference(fingerprint(self._model, mirror.cache))
            if state is None:
                start_over()
            is_taken = state is not None or recording.check(real, columns, is_new=layout.key in self._new)
        finally:
            if not is_taken:
                start_over()
        if not is_taken:
            self._discard(layout, REPLAY_DIFFERS)
            return None
        self._is_torn = bool(mirror.states)
        loan.advance(count)
        self._is_torn = False
        self._held[layout.key] = real.storages
        if state is not None:
            self._discard(layout, f"it keeps state in Python, in `{state}`")
        return recording.model_output(real.outputs, loan.cache)

    def _discard(self, layout: Layout, reason: str) -> None:
        """If a graph of an earlier call is stale, so are the others. A new one would fail again, for `reason`."""
        if layout.key in self._new:
            self._give_up(NotReplayable(reason))
            return
        self._shelf.drop_untrusted()
        self._met.add(layout.key)
        self._written.clear()

    def _addresses(self, model: Fingerprint) -> Any:
        """Also of what only compiled extensions read, which no trace shows. Graphs keep to their stream, too."""
        return model.addresses, [torch.cuda.current_stream(gpu) for gpu in self._gpus]

    def _play(self, loan: Loan, recording: Recording, count: int) -> Any:
        mirror = self._shelf.mirror
        mirror.seek(loan.length)
        self._is_torn = bool(mirror.states)
        outputs = recording.play(loan.cache)
        loan.advance(count)
        mirror.arrive(loan.length)
        self._is_torn = False
        return outputs

    def _record(self, layout: Layout, recording: Recording, loan: Loan, count: int, plain: Callable[[], Any]) -> Any:
        before = fingerprint(self._model, loan.cache)
        expected = self._run_plain(loan.cache, plain)
        try:
            # Known before any trial, which would move that state once too often.
            if name := before.first_difference(fingerprint(self._model, loan.cache)):
                raise NotReplayable(f"it keeps state in Python, in `{name}`")
            if self._shelf.mirror is not loan.mirror:
                raise NotReplayable("it has no static cache, as a step changes the shape of its keys")
            recording.addresses = self._addresses(before)
            recording.record(self._model, layout, self._gpus, slice(loan.length, loan.length + count), expected)
        except Exception as error:
            self._give_up(error)
        else:
            self._shelf.add(layout.key, recording)
            self._shelf.watch(self._model.parameters())
            self._new.add(layout.key)
            self._written.clear()  # an old recording may have gone, and its buffers with it
            self._ready.clear()
        return expected

    def _give_up(self, error: Exception) -> None:
        self.is_on = False
        self.give_back()
        if self._release is not None:
            self._shelf.clear()
        self._layers = []
        self._forget_mirror()
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if not isinstance(error, NotReplayable):
            reason = f"a trial on a static cache failed with {type(error).__name__}: {reason}"
            self._remember(reason, lacked_memory=isinstance(error, torch.OutOfMemoryError))
        warn(self._model, reason)

    def _remember(self, reason: str, lacked_memory: bool) -> None:
        if self._attempt is not None:
            cache_layout, rooms = self._attempt
            rooms_that_lacked = rooms if lacked_memory else None
            self._shelf.failure = Failure(reason, fingerprint(self._model), cache_layout, rooms_that_lacked)

    def _forget_mirror(self) -> None:
        self._met, self._layouts = set[Any](), Counter[int]()
        self._new: set[Any] = set()  # the keys of the graphs that this call recorded
        self._written: dict[Any, torch.Tensor] = {}
        self._ready: dict[int, tuple[Any, ...]] = {}
        # What the trusted graphs read stays allocated until the call ends, whatever becomes of the model.
        self._held: dict[Any, list[Any]] = {}

    def _cross_length(self, loan: Loan) -> int:
        """The encoder's length if a mask can hide padding after it, or else 0."""
        model, lengths = self._model, {layer.keys.shape[2] for layer in loan.cross_layers if has_keys(layer)}
        is_text = len(lengths) == 1 and model.config.is_encoder_decoder and model.main_input_name == "input_ids"
        return lengths.pop() if is_text and "attention_mask" in self._parameters else 0
