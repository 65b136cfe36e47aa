"""One shape of a step: its graph, and the checks that the graph must pass in each call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ....cache_utils import Cache
from ....utils import ModelOutput
from .buffers import Buffers, StepInputs
from .capture import CapturedStep
from .closeness import is_close, replay_tolerance, static_cache_tolerance
from .fingerprint import Address
from .obstacles import NotReplayable
from .rehearsal import as_if_captured, rehearse
from .static_cache import ReplayStaticCache
from .trace import Trace, Tracer


REPLAY_DIFFERS = "a replay gave other results than a real step, so it keeps state in Python"

_Forward: TypeAlias = Callable[[], ModelOutput]


class Addresses(NamedTuple):
    """Where a graph expects things. It is stale once they are elsewhere."""

    tensors: list[Address]  # all of the model's, also those that only compiled extensions read, which no trace shows
    streams: list[torch.cuda.Stream]


class RealStep(NamedTuple):
    """What the model's own Python did on the static cache."""

    outputs: dict[str, Any]
    cached: list[torch.Tensor]  # the keys, values and recurrent states that it wrote
    trace: Trace
    storages: list[torch.UntypedStorage | None]  # the memory that it read


class Recording:
    """A graph with its input buffers. It must not refer to the model, which has to be free to die."""

    # `record` sets these.
    _captured: CapturedStep
    _trace: Trace
    _output_type: type[ModelOutput]
    _outputs: dict[str, Any]

    def __init__(self, static_cache: ReplayStaticCache, buffers: Buffers, dtype: torch.dtype) -> None:
        self.buffers = buffers
        self.addresses: Addresses | None = None  # until it is recorded
        self._static_cache = static_cache
        self._dtype = dtype
        self._checks_left = 1
        self._was_ever_trusted = False

    @property
    def is_trusted(self) -> bool:
        """Whether it has equalled a real step in the current call, or in the last one."""
        return self._checks_left == 0

    @property
    def needs_check(self) -> bool:
        is_recorded = self.addresses is not None
        return is_recorded and not self.is_trusted

    def distrust(self) -> None:
        """Makes a new call check it again."""
        # Without any earlier check it gets two, as the first may be at the very position of the capture.
        self._checks_left = 1 if self._was_ever_trusted else 2

    def record(
        self,
        model: nn.Module,
        inputs: StepInputs,
        gpus: list[torch.device],
        columns: slice,
        addresses: Addresses,
        expected: ModelOutput,
    ) -> None:
        """
        Rehearses, captures and replays the step that fills `columns`, and leaves the static cache as it was.

        `expected` is what plain decoding gave for that step.
        """
        forward = partial(self._forward, model, inputs)
        undo_step = self._static_cache.begin_trial(columns)
        try:
            rehearsed = self._run_traced(rehearse, forward, columns)
            if not is_close(rehearsed.outputs, _computed_outputs(expected), static_cache_tolerance(self._dtype)):
                raise NotReplayable("with a static cache it gives other results than with its own")
            self._trace = rehearsed.trace
            self._capture(forward, gpus)
            undo_step()
            if not self._plays_as(rehearsed, columns, replay_tolerance(self._dtype)):
                raise NotReplayable(REPLAY_DIFFERS)
        finally:
            undo_step()
        self.addresses = addresses

    def run_for_real(self, model: nn.Module, inputs: StepInputs, columns: slice) -> RealStep:
        """Runs the model's Python on the graph's buffers and the static cache."""
        return self._run_traced(as_if_captured, partial(self._forward, model, inputs), columns)

    def check(self, real: RealStep, columns: slice, is_new: bool) -> bool:
        """
        Whether the graph does what `real` did from the same start. It is played only if their traces are equal.

        A graph of an earlier call must give the very same numbers, or a small change to the model could pass for
        rounding. One that `is_new` has the model as it is, and may hold kernels that sum in any order.
        """
        tolerance = replay_tolerance(self._dtype) if is_new else 0.0
        if real.trace != self._trace or not self._plays_as(real, columns, tolerance):
            return False
        self._checks_left -= 1
        if self.is_trusted:
            self._was_ever_trusted = True
        return True

    def play(self, cache: Cache) -> ModelOutput:
        """Replays the graph. The logits last until the next replay, and all other outputs are the caller's."""
        self._captured.play()
        outputs = self._outputs
        if len(outputs) > 1:
            outputs = _cloned_but_for_logits(outputs)
        return self.model_output(outputs, cache)

    def model_output(self, outputs: dict[str, Any], cache: Cache) -> ModelOutput:
        """Wraps a step's outputs as the model would, with the call's own cache."""
        return self._output_type(cache=cache, **outputs)

    def _forward(self, model: nn.Module, inputs: StepInputs) -> ModelOutput:
        return model(**inputs.model_kwargs(self.buffers))

    def _capture(self, forward: _Forward, gpus: list[torch.device]) -> None:
        self._captured = CapturedStep(forward, gpus)
        outputs = self._captured.take_outputs()
        self._output_type = type(outputs)
        self._outputs = _computed_outputs(outputs)

    def _run_traced(self, run: Callable[[_Forward], ModelOutput], forward: _Forward, columns: slice) -> RealStep:
        tracer = Tracer()
        outputs = _computed_outputs(run(partial(tracer.run, forward)))
        cached = [tensor.clone() for tensor in self._static_cache.written_by_step(columns)]
        return RealStep(outputs, cached, tracer.trace(), tracer.storages())

    def _plays_as(self, real: RealStep, columns: slice, tolerance: float) -> bool:
        self._captured.play()
        played = self._outputs | {"cache": self._static_cache.written_by_step(columns)}
        expected = real.outputs | {"cache": real.cached}
        return is_close(played, expected, tolerance)


def _computed_outputs(outputs: ModelOutput) -> dict[str, Any]:
    """Leaves out the cache and the encoder's outputs, which only pass through a step."""
    computed = {}
    for name, value in outputs.items():
        if name == "cache" or name.startswith("encoder_"):
            continue
        if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value)):
            raise NotReplayable(f"it keeps state in Python, in its output `{name}`")
        computed[name] = value
    return computed


def _cloned_but_for_logits(outputs: dict[str, Any]) -> dict[str, Any]:
    cloned = dict(outputs)
    for name, value in outputs.items():
        if name != "logits":
            cloned[name] = tree_map_only(torch.Tensor, torch.clone, value)
    return cloned
