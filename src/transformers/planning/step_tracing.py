"""Runs a forward and a backward pass on a model without weights, to see what each part saves and allocates."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..utils import logging
from .allocations import Meter
from .backward_kernels import BackwardKernels
from .tracing import image_shape
from .workload import Workload


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


logger = logging.get_logger(__name__)


class TracedStep(NamedTuple):
    """The bytes of one part."""

    saved: int  # for its backward pass
    peak: int  # the most that is alive in its two passes, with `saved` but without what other parts have saved
    states: int  # its first input
    other_inputs: int  # such as the mask, which all blocks share


def trace_step(
    model: "PreTrainedModel", kinds: dict[str, Any], workload: Workload, length: int
) -> dict[str, TracedStep]:
    """By the name of each part that runs, or empty if the model needs values. `kinds` is as for `Tracer`."""
    step = _Step(model, kinds)
    try:
        with torch.inference_mode(False), torch.enable_grad(), step.watched():
            with BackwardKernels(workload.on_gpu), step.meter:
                # A caller holds the outputs, and so the logits, through the backward pass.
                outputs = _forward(model, workload, length)
                sum(map(_loss, outputs)).backward()  # type: ignore[union-attr]
    except Exception as error:  # any model's code, on tensors that it was not written for
        logger.info(f"The activations of {type(model).__name__} are estimated from its config: {error}")
        return {}
    return step.figures()


def _forward(model: "PreTrainedModel", workload: Workload, length: int) -> list[Tensor]:
    """Returns what the loss is computed from: the features of one image for each row, and the logits."""
    config = model.config
    rows = workload.rows
    empty = partial(torch.empty, dtype=config.dtype, device="meta")
    ids = empty(rows, length, dtype=torch.long)
    pixels = image_shape(config)

    inputs: dict[str, Any]
    if model.main_input_name == "pixel_values" and pixels:
        inputs = {"pixel_values": empty(rows, *pixels)}
    elif model.main_input_name == "input_features":
        inputs = {"input_features": empty(rows, config.num_mel_bins, 2 * config.max_source_positions)}
    else:  # several rows are taken to be padded
        inputs = {"input_ids": ids, "attention_mask": ids if rows > 1 else None}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    if model.can_generate():
        inputs["use_cache"] = False

    outputs = []
    if pixels and "pixel_values" not in inputs and hasattr(model, "get_image_features"):
        features = model.get_image_features(pixel_values=empty(rows, *pixels))
        outputs += tree_leaves(getattr(features, "pooler_output", features))
    return [*outputs, model(**inputs)[0]]


def _loss(logits: Tensor) -> Tensor:
    """As upstream's loss for a language model."""
    flat = logits.float().flatten(0, -2)
    return nn.functional.cross_entropy(flat, flat.new_empty(len(flat), dtype=torch.long))


class _Step:
    """Notes which part runs, in both passes, and which allocations autograd saves for it."""

    def __init__(self, model: "PreTrainedModel", kinds: dict[str, Any]) -> None:
        self.model = model
        self.kinds = kinds
        self.meter = Meter()
        # By part, the size of each saved allocation under its `id`
        self.saved: dict[str, dict[int, int]] = defaultdict(dict)
        self.inputs: dict[str, tuple[int, int]] = {}
        # Of blocks of one kind only the first runs. The others are its twins.
        self.firsts: dict[Any, tuple[str, tuple | None]] = {}
        self.twins: dict[str, str] = {}

    @contextmanager
    def watched(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.firsts.clear)
            for module, name in {self.model.get_submodule(name): name for name in self.kinds}.items():
                module.forward = partial(self._run_part, name, module)
                stack.callback(delattr, module, "forward")
            for weight in self.model.parameters():
                if weight.requires_grad:
                    stack.callback(weight.register_post_accumulate_grad_hook(_drop_gradient).remove)
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._note_saved, lambda tensor: tensor))
            yield

    def figures(self) -> dict[str, TracedStep]:
        all_saved = {key for saved in self.saved.values() for key in saved}
        savers: dict[int, list[str]] = defaultdict(list)
        for part, saved in self.saved.items():
            for key in saved:
                savers[key].append(part)

        peaks: Counter[str] = Counter()
        alive_for: Counter[str] = Counter()
        unsaved = 0
        for allocation, change in self.meter.events:
            if id(allocation) in all_saved:
                for part in savers[id(allocation)]:
                    alive_for[part] += change
            else:
                unsaved += change
            if change >= 0:
                peaks[allocation.part] = max(peaks[allocation.part], unsaved + alive_for[allocation.part])

        figures = {
            name: TracedStep(sum(self.saved[name].values()), peaks[name], *inputs)
            for name, inputs in self.inputs.items()
        }
        return figures | {name: figures[twin] for name, twin in self.twins.items()}

    def _note_saved(self, tensor: Tensor) -> Tensor:
        if lease := getattr(tensor.untyped_storage(), "_lease", None):  # a weight has none
            self.saved[self.meter.part][id(lease.allocation)] = lease.allocation.size
        return tensor.detach()

    def _run_part(self, name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self.meter.part = name
        states = args[0] if args else kwargs.get("hidden_states")
        if not isinstance(states, Tensor):
            self.inputs[name] = 0, 0
            return self._with_backward_noted(name, type(module).forward(module, *args, **kwargs))

        kind = self.kinds[name], states.shape, states.requires_grad
        twin, rest = self.firsts.get(kind, (name, None))
        if twin != name:
            self.twins[name] = twin
            return states if rest is None else (states, *rest)

        others = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each is not states]
        self.inputs[name] = states.nbytes, sum(each.nbytes for each in others)
        output = type(module).forward(module, *args, **kwargs)
        if self.kinds[name] is not None and isinstance(output, (Tensor, tuple)):
            first, rest = (output, None) if isinstance(output, Tensor) else (output[0], output[1:])
            if getattr(first, "shape", None) == states.shape and first.requires_grad == states.requires_grad:
                self.firsts[kind] = name, rest
        return self._with_backward_noted(name, output)

    def _with_backward_noted(self, name: str, output: Any) -> Any:
        """The part's backward pass starts when its output has its gradient."""
        first = next(iter(tree_leaves(output)), None)
        if isinstance(first, Tensor) and first.grad_fn is not None:
            first.register_hook(lambda _: setattr(self.meter, "part", name))
        return output


def _drop_gradient(weight: Tensor) -> None:
    """A plan counts the gradients that stay by their weights, so a trace is to see only those on their way."""
    weight.grad = None
