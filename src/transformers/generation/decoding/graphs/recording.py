"""One shape of a step: its graph, and the checks that the graph must pass in each call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .buffers import Layout
from .mirror import Mirror
from .obstacles import NotReplayable
from .rehearsal import as_if_captured, rehearse
from .tape import Tape
from .trace import Trace, Tracer


class RealStep(NamedTuple):
    """What the model's own Python did on the static cache."""

    outputs: dict[str, Any]
    cached: list[torch.Tensor]  # its keys, values and recurrent states
    trace: Trace
    storages: list[Any]


class Recording:
    """It must not refer to the model, which has to be free to die."""

    def __init__(self, mirror: Mirror, buffers: dict[Any, torch.Tensor], dtype: torch.dtype) -> None:
        self.buffers = buffers
        self.is_recorded = False
        # Those of the model's tensors, and the streams, when it was recorded
        self.addresses: Any = None
        self._mirror = mirror
        self._dtype = dtype
        self._checks_left = 1
        self._was_ever_trusted = False

    @property
    def is_trusted(self) -> bool:
        """Whether it has equalled a real step in the current call, or in the last one."""
        return self._checks_left == 0

    def distrust(self) -> None:
        """For a new call. Its first step may be at the very position of the capture, which would prove little."""
        self._checks_left = 1 if self._was_ever_trusted else 2

    def record(self, model: Any, layout: Layout, gpus: list[torch.device], columns: slice, expected: Any) -> None:
        """Plain decoding gave `expected` for the step that fills `columns`. The static cache is left as it was."""
        step = self._step(model, layout)
        start_over = self._mirror.bookmark(columns)
        try:
            rehearsed = self._run(rehearse, step, columns)
            if not _is_close(rehearsed.outputs, _computed(expected), _static_cache_tolerance(self._dtype)):
                raise NotReplayable("with a static cache it gives other results than with its own")
            self._trace = rehearsed.trace
            self._tape = Tape(step, gpus)
            self._type = type(self._tape.outputs)
            self._outputs = _computed(self._tape.outputs)
            del self._tape.outputs
            start_over()
            if not self._plays_as(rehearsed, columns, _replay_tolerance(self._dtype)):
                raise NotReplayable(REPLAY_DIFFERS)
        finally:
            start_over()
        self.is_recorded = True

    def run_for_real(self, model: Any, layout: Layout, columns: slice) -> RealStep:
        return self._run(as_if_captured, self._step(model, layout), columns)

    def check(self, real: RealStep, columns: slice, is_new: bool) -> bool:
        """
        Whether the graph does what `real` did from the same start. It is played only if their traces are equal.

        A graph of an earlier call must give the very same numbers, or a small change to the model could pass for
        rounding. One that `is_new` has the model as it is, and may hold kernels that sum in any order.
        """
        tolerance = _replay_tolerance(self._dtype) if is_new else 0.0
        if real.trace != self._trace or not self._plays_as(real, columns, tolerance):
            return False
        self._checks_left -= 1
        self._was_ever_trusted |= self.is_trusted
        return True

    def play(self, cache: Any) -> Any:
        """The logits last until the next replay. All else is the caller's."""
        self._tape.play()
        outputs = self._outputs
        if len(outputs) > 1:
            outputs = {
                k: v if k == "logits" else tree_map_only(torch.Tensor, torch.clone, v) for k, v in outputs.items()
            }
        return self.model_output(outputs, cache)

    def model_output(self, outputs: dict[str, Any], cache: Any) -> Any:
        return self._type(cache=cache, **outputs)

    def _step(self, model: Any, layout: Layout) -> Callable[[], Any]:
        return lambda: model(**layout.inputs(self.buffers))

    def _run(self, runner: Callable[[Any], Any], step: Callable[[], Any], columns: slice) -> RealStep:
        tracer = Tracer()
        outputs = _computed(runner(partial(tracer.run, step)))
        cached = [tensor.clone() for tensor in self._mirror.written_by_step(columns)]
        return RealStep(outputs, cached, tracer.trace(), tracer.storages())

    def _plays_as(self, real: RealStep, columns: slice, tolerance: float) -> bool:
        self._tape.play()
        played = self._outputs | {"cache": self._mirror.written_by_step(columns)}
        return _is_close(played, real.outputs | {"cache": real.cached}, tolerance)


REPLAY_DIFFERS = "a replay gave other results than a real step, so it keeps state in Python"


def _static_cache_tolerance(dtype: torch.dtype) -> float:
    """Attention over a longer cache rounds differently. TF32 has the 10 bits of float16."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16
    return max(torch.finfo(dtype).eps ** 0.5, 1e-3)


def _replay_tolerance(dtype: torch.dtype) -> float:
    return max(torch.finfo(dtype).eps / 2, 1e-5)


def _computed(outputs: Any) -> dict[str, Any]:
    """Without what only passes through a step."""
    computed = {name: value for name, value in outputs.items() if name != "cache" and not name.startswith("encoder_")}
    for name, value in computed.items():
        if not all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value)):
            raise NotReplayable(f"it keeps state in Python, in its output `{name}`")
    return computed


def _is_close(actual: dict[str, Any], expected: dict[str, Any], tolerance: float) -> bool:
    """By the length of the difference, with the same places at infinity. A tolerance of 0 asks for equal numbers."""
    first, second = ([leaf for leaf in tree_leaves(each) if leaf is not None] for each in (actual, expected))
    if [(leaf.shape, leaf.dtype) for leaf in first] != [(leaf.shape, leaf.dtype) for leaf in second]:
        return False
    for ours, theirs in zip(first, second):
        theirs = theirs.to(ours.device)
        if torch.equal(ours, theirs):
            continue
        ours, theirs = ours.float(), theirs.float()
        is_ordinary = theirs.abs() < 1e30
        error = (ours - theirs).where(is_ordinary | (ours != theirs), 0).norm()
        if not tolerance or not error <= tolerance * theirs.where(is_ordinary, 0).norm():
            return False
    return True
