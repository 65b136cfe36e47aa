"""A graph reads its inputs at fixed addresses, in fixed shapes. These are its buffers, and how they are filled."""

from collections.abc import Hashable, MutableMapping
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ....cache_utils import Cache
from ....utils import ModelOutput
from .fingerprint import CONSTANT_TYPES
from .obstacles import NotReplayable
from .static_cache import ReplayStaticCache


class Step(NamedTuple):
    """
    The inputs of one decoding step.

    A table is an input with one column for each token of the text, such as the positions. With `tables`, the same
    `inputs` serve many steps, and the graph picks its own columns. Otherwise they are this step's alone.
    """

    inputs: dict[str, Any]
    overrides: dict[str, Any]  # they take precedence over `inputs`
    ids: torch.Tensor  # the new tokens
    ids_name: str
    mask_name: str
    tables: tuple[str, ...] | None = None  # the names of those inputs
    beyond: int = 0  # how many columns the tables and the mask have after this step's end


class BufferSpec(NamedTuple):
    """Describes the buffer for one tensor among a step's inputs."""

    name: str  # of the input
    leaf_index: int  # among the leaves of that input
    # "exact" has the tensor's shape, "columns" the static cache's capacity, and "encoder" its cross capacity.
    kind: Literal["exact", "columns", "encoder"]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


Buffers: TypeAlias = dict[BufferSpec, torch.Tensor]
# Steps with equal keys can share a graph.
GraphKey: TypeAlias = tuple[Hashable, ...]

# Stands for the cache among the leaves of an input.
_CACHE = object()


class _FlatInput(NamedTuple):
    leaves: list[Hashable]  # each is a `BufferSpec`, `_CACHE` or a constant
    structure: TreeSpec


class StepInputs:
    """A step's inputs, taken apart into constants, which a graph bakes in, and tensors, which go through buffers."""

    def __init__(self, step: Step, cache: Cache, static_cache: ReplayStaticCache, takes_mask: bool) -> None:
        self.step = step
        self._static_cache = static_cache
        self._tables = step.tables or ()
        self._tensors: dict[BufferSpec, torch.Tensor] = {}
        self._flat_inputs: dict[str, _FlatInput] = {}
        for name, value in self._complete_inputs(takes_mask).items():
            self._flat_inputs[name] = self._flatten(name, value, cache)
        described = [(name, *flat.leaves) for name, flat in self._flat_inputs.items()]
        self.key: GraphKey = (step.tables, *described)

    def allocate_buffers(self, shared: MutableMapping[BufferSpec, torch.Tensor]) -> Buffers:
        """Takes them from `shared`, the buffers of the other graphs, and adds those that it lacks."""
        buffers = {}
        for spec in self._tensors:
            buffer = shared.get(spec)
            if buffer is None:
                with torch.inference_mode(False):
                    buffer = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
                shared[spec] = buffer
            buffers[spec] = buffer
        return buffers

    def write(self, buffers: Buffers, last_written: dict[BufferSpec, torch.Tensor], step_end: int) -> None:
        """Copies the tensors into `buffers`. Those that serve many steps are noted in `last_written`, and go once."""
        for spec, tensor in self._tensors.items():
            buffer = buffers[spec]
            if spec.kind == "exact" and spec.name != "encoder_outputs":
                buffer.copy_(tensor)
                continue
            if last_written.get(spec) is tensor:
                continue
            last_written[spec] = tensor
            if spec.kind == "columns":
                _write_columns(buffer, tensor, tensor_end=step_end + self.step.beyond)
            else:
                _write_padded(buffer, tensor)

    def ids_buffer(self, buffers: Buffers) -> torch.Tensor:
        spec = self._flat_inputs[self.step.ids_name].leaves[0]
        assert isinstance(spec, BufferSpec)
        return buffers[spec]

    def model_kwargs(self, buffers: Buffers) -> dict[str, Any]:
        """The inputs, rebuilt over `buffers`. It runs inside the graph, so the host need not pick a step's columns."""
        kwargs = {}
        for name, flat in self._flat_inputs.items():
            values = [self._value_of(leaf, buffers) for leaf in flat.leaves]
            kwargs[name] = tree_unflatten(values, flat.structure)
        for name in self._tables:
            table = kwargs[name]
            count = kwargs[self.step.ids_name].shape[-1]
            offsets = torch.arange(count, device=table.device)
            columns = offsets + self._static_cache.position.to(table.device)
            kwargs[name] = table.index_select(-1, columns)
        return kwargs

    def _complete_inputs(self, takes_mask: bool) -> dict[str, Any]:
        """All inputs of the step, with the masks that a static cache needs."""
        step = self.step
        inputs = step.inputs | step.overrides | {step.ids_name: step.ids}
        inputs.pop("tokenizer", None)  # it is meant for stop strings, and only falls through to the forward
        if self._static_cache.cross_capacity and inputs.get("attention_mask") is None:
            encoder_states = inputs["encoder_outputs"][0]
            inputs["attention_mask"] = step.ids.new_ones(encoder_states.shape[:2])
        # Without a mask, some models make one as long as the text.
        if takes_mask and inputs.get(step.mask_name) is None:
            inputs[step.mask_name] = step.ids.new_ones(len(step.ids), 1)
        encoder_outputs = inputs.get("encoder_outputs")
        if isinstance(encoder_outputs, ModelOutput):
            inputs["encoder_outputs"] = _without_layer_outputs(encoder_outputs)
        return inputs

    def _flatten(self, name: str, value: object, cache: Cache) -> _FlatInput:
        """Describes each leaf of one input, and notes its tensors."""
        leaves, structure = tree_flatten(value)
        described: list[Hashable] = []
        for index, leaf in enumerate(leaves):
            if leaf is cache:
                described.append(_CACHE)
            elif isinstance(leaf, CONSTANT_TYPES):
                described.append(leaf)
            elif isinstance(leaf, torch.Tensor):
                spec = self._buffer_spec(name, index, leaf)
                self._tensors[spec] = leaf
                described.append(spec)
            else:
                raise NotReplayable(f"it keeps state in Python, in its input `{name}`")
        return _FlatInput(described, structure)

    def _buffer_spec(self, name: str, leaf_index: int, tensor: torch.Tensor) -> BufferSpec:
        shape = list(tensor.shape)
        is_padding_mask = name == self.step.mask_name and tensor.ndim == 2
        kind: Literal["exact", "columns", "encoder"] = "exact"
        if name in self._tables or is_padding_mask:
            kind = "columns"
            shape[-1] = self._static_cache.capacity
        elif self._static_cache.cross_capacity and name in ("encoder_outputs", "attention_mask"):
            kind = "encoder"
            shape[1] = self._static_cache.cross_capacity
        return BufferSpec(name, leaf_index, kind, tuple(shape), tensor.dtype, tensor.device)

    def _value_of(self, leaf: Hashable, buffers: Buffers) -> object:
        if leaf is _CACHE:
            return self._static_cache.model_input
        if isinstance(leaf, BufferSpec):
            return buffers[leaf]
        return leaf


def _without_layer_outputs(encoder_outputs: ModelOutput) -> ModelOutput:
    """Drops the tuples with a tensor for each layer of the encoder, which no decoder reads."""
    fields = {name: value for name, value in encoder_outputs.items() if not isinstance(value, tuple)}
    return type(encoder_outputs)(**fields)


def _write_columns(buffer: torch.Tensor, tensor: torch.Tensor, tensor_end: int) -> None:
    """Places `tensor` so that it ends at column `tensor_end`, and cuts off what then lies outside `buffer`."""
    tensor_start = tensor_end - tensor.shape[-1]
    start = max(tensor_start, 0)
    stop = min(tensor_end, buffer.shape[-1])
    width = max(stop - start, 0)
    skipped = start - tensor_start
    buffer.fill_(1)  # a mask's later columns are hidden by causality
    buffer[..., start:stop].copy_(tensor[..., skipped : skipped + width])


def _write_padded(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
    """Places `tensor` at the start of each dimension, and zeros after it."""
    corner = tuple(slice(size) for size in tensor.shape)
    buffer.zero_()
    buffer[corner].copy_(tensor)
