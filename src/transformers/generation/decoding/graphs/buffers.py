"""A graph reads its inputs at fixed addresses, in fixed shapes. These are its buffers, and how they are filled."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ....utils import ModelOutput
from .fingerprint import PLAIN
from .mirror import Mirror
from .obstacles import NotReplayable


class Step(NamedTuple):
    """
    With `tables`, `inputs` serve many steps: the mask and the inputs of those names are whole, and reach `beyond`
    this step's end. Otherwise they are this step's alone.
    """

    inputs: dict[str, Any]
    overrides: dict[str, Any]
    ids: torch.Tensor
    ids_name: str
    mask_name: str
    tables: tuple[str, ...] | None = None
    beyond: int = 0


class _Leaf(NamedTuple):
    name: str
    place: int  # among the leaves of that input
    kind: str  # "exact", "columns" of the cache, or "encoded" and padded
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Layout:
    """Steps with the same `key` can share a graph."""

    def __init__(self, step: Step, cache: Any, mirror: Mirror, takes_mask: bool) -> None:
        self.step, self._mirror, self.tensors = step, mirror, dict[_Leaf, torch.Tensor]()
        self._trees: dict[str, tuple[list[Any], Any]] = {}
        inputs = step.inputs | step.overrides | {step.ids_name: step.ids}
        inputs.pop("tokenizer", None)  # it is meant for stop strings, and only falls through to the forward
        if mirror.cross_length and inputs.get("attention_mask") is None:
            inputs["attention_mask"] = step.ids.new_ones(inputs["encoder_outputs"][0].shape[:2])
        if takes_mask and inputs.get(step.mask_name) is None:  # or some models make one as long as the text
            inputs[step.mask_name] = step.ids.new_ones(len(step.ids), 1)
        for name, value in inputs.items():
            if name == "encoder_outputs" and isinstance(value, ModelOutput):  # the decoder reads none of these
                value = type(value)(**{key: each for key, each in value.items() if not isinstance(each, tuple)})
            leaves, tree = tree_flatten(value)
            self._trees[name] = [self._describe(name, *each, cache) for each in enumerate(leaves)], tree
        self.key = step.tables, *((name, *leaves) for name, (leaves, _) in self._trees.items())

    def _describe(self, name: str, index: int, value: Any, cache: Any) -> Any:
        if value is cache:
            return Mirror
        if isinstance(value, PLAIN):
            return value
        if not isinstance(value, torch.Tensor):
            raise NotReplayable(f"it keeps state in Python, in its input `{name}`")
        kind, shape = "exact", list(value.shape)
        if name in (self.step.tables or ()) or (name == self.step.mask_name and value.ndim == 2):
            kind, shape[-1] = "columns", self._mirror.capacity
        elif self._mirror.cross_length and name in ("encoder_outputs", "attention_mask"):
            kind, shape[1] = "encoded", self._mirror.cross_length
        leaf = _Leaf(name, index, kind, tuple(shape), value.dtype, value.device)
        self.tensors[leaf] = value
        return leaf

    def buffers(self, shared: Any) -> dict[_Leaf, torch.Tensor]:
        """`shared` has those of the mirror's other graphs."""
        with torch.inference_mode(False):
            new = {
                leaf: torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
                for leaf in self.tensors
                if leaf not in shared
            }
        shared.update(new)
        return {leaf: shared[leaf] for leaf in self.tensors}

    def write(self, buffers: dict[_Leaf, torch.Tensor], written: dict[_Leaf, torch.Tensor], end: int) -> None:
        """The step ends at column `end`. `written` has what this call last put into each buffer."""
        for leaf, value in self.tensors.items():
            buffer = buffers[leaf]
            if leaf.kind == "exact" and leaf.name != "encoder_outputs":
                buffer.copy_(value)
            elif written.get(leaf) is not value:
                written[leaf] = value
                if leaf.kind == "columns":  # a mask's later columns are hidden by causality
                    last = end + self.step.beyond
                    first, stop = max(last - value.shape[-1], 0), min(last, leaf.shape[-1])
                    start = first - (last - value.shape[-1])
                    buffer.fill_(1)[..., first:stop].copy_(value[..., start : start + max(stop - first, 0)])
                else:
                    buffer.zero_()[tuple(map(slice, value.shape))].copy_(value)

    def ids_buffer(self, buffers: dict[_Leaf, torch.Tensor]) -> torch.Tensor:
        return buffers[self._trees[self.step.ids_name][0][0]]

    def inputs(self, buffers: dict[_Leaf, torch.Tensor]) -> dict[str, Any]:
        """Part of the graph: it takes the step's columns from the tables, so that the host need not."""
        inputs = {}
        for name, (leaves, tree) in self._trees.items():
            values = [self._mirror.cache if leaf is Mirror else buffers.get(leaf, leaf) for leaf in leaves]
            inputs[name] = tree_unflatten(values, tree)
        for name in self.step.tables or ():
            table, count = inputs[name], inputs[self.step.ids_name].shape[-1]
            columns = torch.arange(count, device=table.device) + self._mirror.position.to(table.device)
            inputs[name] = table.index_select(-1, columns)
        return inputs
