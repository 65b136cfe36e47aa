"""
Replay for one model in one call. `Replay._step` is the whole algorithm.

A step is run in one of four ways:

- plain: by the model's Python on the call's own cache, as without replay;
- recorded: plain, and then captured as a graph;
- checked: by the model's Python on the static cache, and then by the graph, which must do the same;
- played: by the graph alone. No graph is played before it has passed a check in the same call.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import torch

from ....cache_utils import Cache
from ....placement.call_record import current_record
from ....placement.hooks import compute_devices
from ....placement.refusals import ASK_THE_DOCTOR, No, first_line
from ....utils import ModelOutput
from .buffers import GraphKey, Step, StepInputs
from .call_state import CallState, LoadedStep
from .expert_caches import ExpertCaches
from .fingerprint import Fingerprint, fingerprint
from .graph_cache import GraphCache
from .key_sharing import KeySharing
from .obstacles import NotReplayable, step_aside
from .provider import StaticCacheProvider
from .recording import REPLAY_DIFFERS, Addresses, Recording
from .redirect import CacheRedirect


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel


PlainPass: TypeAlias = Callable[[], ModelOutput]
MAKE_ROOM = "Leave it room, with a plan from `plan_placement` for your `batch_size` and `max_length`"


class Replay:
    """
    Runs the passes of `model` in one call. Once `is_on` is false, the caller runs them itself.

    `max_positions` is the model's limit on the length of a text, and `max_length` is the call's.
    """

    def __init__(self, model: "PreTrainedModel", graph_cache: GraphCache, max_positions: int, max_length: int) -> None:
        self.is_on = True
        self._model = model
        self._call_record = current_record()  # a draft may run in another thread
        self._graph_cache = graph_cache
        self._max_length = max_length
        # A capture starts on the first, which is the model's own.
        self._gpus = sorted(compute_devices(model), key=lambda gpu: (gpu != model.device, gpu.index))
        self._forward_parameters = inspect.signature(model.forward).parameters
        self._expert_caches = ExpertCaches(model)
        self._call = CallState()
        self._key_sharing = KeySharing(graph_cache, self._call)
        self._provider = StaticCacheProvider(model, graph_cache, self._call, self._gpus, max_positions)
        self._redirect: CacheRedirect | None = None
        self._unlock: Callable[[], object] | None = None  # set once this call has locked the graph cache
        # True while the cache's contents and its length disagree, so that it stays true after an interrupt there.
        self._is_cache_torn = False

    def prefill(self, cache: Cache, plain: PlainPass) -> ModelOutput:
        """Runs `plain`, the prompt's pass. Its keys go into the static cache of an earlier call, if there is one."""
        self._key_sharing.unshare()
        if not self._lock_graph_cache():
            return plain()
        return self._run_plain(cache, plain)

    def step(
        self, cache: Cache, count: int, length: int, describe: Callable[[], Step], plain: PlainPass
    ) -> ModelOutput:
        """Feeds the last `count` of `length` tokens. `describe` gives the inputs, and `plain` runs without replay."""
        with self._expert_caches.step():
            return self._step(cache, count, length, describe, plain)

    def step_without_graph(self, cache: Cache, plain: PlainPass) -> ModelOutput:
        """Runs `plain`, a step whose shape is not worth a graph."""
        self.give_back()
        return self._run_plain(cache, plain)

    def give_back(self, copies_back: bool = True) -> None:
        """Gives the call's cache its own layers again. With `copies_back`, they get what replayed steps have added."""
        redirect = self._redirect
        if redirect is None:
            return
        self._redirect = None
        was_torn = self._is_cache_torn
        self._is_cache_torn = True
        redirect.end(copies_back)
        self._is_cache_torn = was_torn

    def close(self, keeps_cache: bool) -> bool:
        """Ends the call, and returns whether its cache is whole. An interrupted replay can tear recurrent states."""
        self.is_on = False
        try:
            self.give_back(copies_back=keeps_cache)
        finally:
            if keeps_cache:
                self._key_sharing.unshare()
        if self._unlock is not None:
            self._unlock()
        self._key_sharing.forget()
        self._call.clear()
        return not self._is_cache_torn

    def _step(
        self, cache: Cache, count: int, length: int, describe: Callable[[], Step], plain: PlainPass
    ) -> ModelOutput:
        try:
            if self._expert_caches.have_moved:
                raise NotReplayable("its experts or their slots moved in the middle of a call")
            redirect = self._redirect_cache(cache, count, tokens_left=self._max_length - length)
            loaded = self._load(describe(), redirect, count)
            if loaded is not None and loaded.recording.needs_check:
                outputs = self._check(loaded, redirect, count)
                if outputs is not None:
                    return outputs
                # The graph was stale and is gone. Unless that has ended replay, the step gets a new recording.
                loaded = self._load(loaded.inputs.step, redirect, count) if self.is_on else None
        except Exception as error:
            self._give_up(error)
            loaded = None

        if loaded is None:
            return self.step_without_graph(cache, plain)
        if loaded.recording.is_trusted:
            return self._play(loaded.recording, redirect, count)
        return self._record(loaded, redirect, count, plain)

    def _lock_graph_cache(self) -> bool:
        """Returns whether this call holds the lock, which it takes if that is free."""
        if self._unlock is not None:
            return True
        if not self._graph_cache.in_use.acquire(blocking=False):
            return False
        self._unlock = weakref.finalize(self, self._graph_cache.in_use.release)
        self._graph_cache.distrust_all()
        return True

    def _redirect_cache(self, cache: Cache, count: int, tokens_left: int) -> CacheRedirect:
        """Redirects `cache`, and sees to a static cache with room for `count` more tokens."""
        if not self._lock_graph_cache():
            raise NotReplayable("its graphs are in use by another thread or an outer call", "Let the calls take turns")
        redirect = self._redirect
        if redirect is None or not redirect.has_room_for(count):
            self.give_back()
            redirect = CacheRedirect(cache)
            self._redirect = redirect
            self._key_sharing.track(redirect.layers)
            self._provider.provide(redirect, count, tokens_left)
        self._provider.require_gain(redirect, count, self._graph_cache.static_cache.capacity)
        return redirect

    def _load(self, step: Step, redirect: CacheRedirect, count: int) -> LoadedStep | None:
        """Puts the cache and the inputs where the step's graph reads them. Returns None if it gets no graph yet."""
        if redirect.static_cache is not None:
            loaded = self._call.load_ids_only(step, count)
            if loaded is not None:
                return loaded

        static_cache = self._graph_cache.static_cache
        takes_mask = step.mask_name in self._forward_parameters
        inputs = StepInputs(step, redirect.cache, static_cache, takes_mask)
        recording = self._graph_cache.recordings.get(inputs.key)
        if recording is None:
            if not self._call.is_worth_recording(inputs.key, count):
                return None
            buffers = inputs.allocate_buffers(self._graph_cache.buffers)
            recording = Recording(static_cache, buffers, self._compute_dtype())
        if redirect.static_cache is None:
            redirect.move_into(static_cache)
        return self._call.load(inputs, recording, count, step_end=redirect.length + count)

    def _run_plain(self, cache: Cache, plain: PlainPass) -> ModelOutput:
        if not self.is_on:
            return plain()
        return self._key_sharing.run(cache, plain)

    def _record(self, loaded: LoadedStep, redirect: CacheRedirect, count: int, plain: PlainPass) -> ModelOutput:
        """Takes the step plainly, and then captures it on the static cache, which is still at the step's start."""
        inputs, recording = loaded
        self.give_back()
        before = fingerprint(self._model, redirect.cache)
        outputs = self._run_plain(redirect.cache, plain)
        try:
            # This is known before any trial, which would move such state once too often.
            if changed := before.first_difference(fingerprint(self._model, redirect.cache)):
                raise NotReplayable(f"it keeps state in Python, in `{changed}`")
            if not self._graph_cache.has_static_cache:  # the plain step's keys did not fit into it
                raise NotReplayable("it has no static cache, as a step changes the shape of its keys")
            columns = redirect.next_columns(count)
            with self._expert_caches.uncounted():
                recording.record(self._model, inputs, self._gpus, columns, self._addresses(before), expected=outputs)
        except Exception as error:
            self._give_up(error)
        else:
            self._graph_cache.add(inputs.key, recording)
            self._graph_cache.clear_when_freed(self._model.parameters())
            self._call.note_recorded(inputs.key)
        return outputs

    def _check(self, loaded: LoadedStep, redirect: CacheRedirect, count: int) -> ModelOutput | None:
        """Compares a graph with a real step, and returns that step's outputs. If it is stale, no step is taken."""
        inputs, recording = loaded
        static_cache = self._graph_cache.static_cache
        before = fingerprint(self._model, static_cache.model_input)
        if self._addresses(before) != recording.addresses:
            self._discard(inputs.key, "its weights moved in the middle of a call")
            return None

        columns = redirect.next_columns(count)
        undo_step = static_cache.begin_trial(columns)
        is_step_taken = False
        try:
            real = recording.run_for_real(self._model, inputs, columns)
            changed = before.first_difference(fingerprint(self._model, static_cache.model_input))
            if changed is None:
                undo_step()
                with self._expert_caches.uncounted():
                    is_step_taken = recording.check(real, columns, is_new=self._call.has_recorded(inputs.key))
            else:
                # The real step has moved state in Python. It counts, as a second one would move that once too often.
                is_step_taken = True
        finally:
            if not is_step_taken:
                undo_step()
        if not is_step_taken:
            self._discard(inputs.key, REPLAY_DIFFERS)
            return None

        self._is_cache_torn = bool(static_cache.recurrent_states)
        redirect.advance(count)
        self._is_cache_torn = False
        self._call.keep_alive(inputs.key, real.storages)
        if changed is not None:
            self._discard(inputs.key, f"it keeps state in Python, in `{changed}`")
        return recording.model_output(real.outputs, redirect.cache)

    def _play(self, recording: Recording, redirect: CacheRedirect, count: int) -> ModelOutput:
        static_cache = self._graph_cache.static_cache
        static_cache.begin_step(redirect.length)
        # Keys past the cache's length are ignored, but a recurrent state is overwritten.
        self._is_cache_torn = bool(static_cache.recurrent_states)
        outputs = recording.play(redirect.cache)
        redirect.advance(count)
        static_cache.end_step(redirect.length)
        self._is_cache_torn = False
        self._call_record.count_replay(self._model)
        return outputs

    def _discard(self, key: GraphKey, reason: str) -> None:
        """Drops a graph that has failed its check."""
        if self._call.has_recorded(key):
            self._give_up(NotReplayable(reason))  # a new one would fail again
        else:
            self._graph_cache.drop_untrusted()  # the other graphs of earlier calls are stale too
            self._call.note_stale(key)

    def _give_up(self, error: Exception) -> None:
        """Ends replay for this call, frees the graphs, and says why."""
        self.is_on = False
        self.give_back()
        if self._unlock is not None:
            self._graph_cache.clear()
        self._key_sharing.forget()
        self._call.clear()

        if isinstance(error, NotReplayable):
            no = No(first_line(error), error.cure)
        else:
            lacked_memory = isinstance(error, torch.OutOfMemoryError)
            reason = f"a trial on a static cache failed with {type(error).__name__}: {first_line(error)}"
            no = No(reason, MAKE_ROOM if lacked_memory else ASK_THE_DOCTOR)
            self._provider.remember_failure(no, lacked_memory)
        step_aside(self._model, no, self._call_record)

    def _addresses(self, model: Fingerprint) -> Addresses:
        streams = [torch.cuda.current_stream(gpu) for gpu in self._gpus]
        return Addresses(model.addresses, streams)

    def _compute_dtype(self) -> torch.dtype:
        if torch.is_autocast_enabled("cuda"):
            return torch.get_autocast_dtype("cuda")
        return self._model.dtype
