"""The memory that each part of a model needs in a training step, besides its weights and what AdamW keeps of them."""

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

from ..modeling_layers import GradientCheckpointingLayer
from .adapters import name_in_base
from .backward_kernels import save_input
from .empty_model import EmptyModel
from .layer_memory import FLOAT32
from .step_tracing import TracedStep, trace_step
from .updates import Updates
from .workload import Training, Workload


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel
    from .footprint import Part


# Without a trace, a block is taken to save this many times what is alive at once in its forward pass.
SAVED_COPIES = 2
# In float32: the logarithms of the probabilities, their gradient, and that of the logits
LOSS_COPIES = 3


class StepNeed(NamedTuple):
    activations: int  # kept from the part's forward pass to its backward pass
    working: int  # more, while one of the two runs


class TrainingNeeds:
    def __init__(self, empty: EmptyModel, parts: list["Part"], kinds: dict[str, Any]) -> None:
        self._empty = empty
        self._parts = parts
        self._kinds = kinds
        self._untraced: set[Workload] = set()

    def updates(self, training: Training | None) -> Updates:
        if training is None:
            return Updates({}, self._empty.merged, keeps_merged=False)
        trained = dict(self._empty.trained_by_adapter)
        if training.kind == "full":
            weights = self._empty.model.named_parameters(remove_duplicate=False)
            trained |= {name: self._empty.sizes[name] for name, weight in weights if weight.requires_grad}
        return Updates(trained, self._empty.merged, keeps_merged=not training.gradient_checkpointing)

    def is_traced(self, workload: Workload) -> bool:
        """Whether the needs that `of_parts` gave for it come from a trace."""
        return workload not in self._untraced

    def of_parts(self, workload: Workload, training: Training, length: int) -> list[StepNeed]:
        traced = trace_step(self._model_for(training), self._kinds, workload, length)
        if not traced:
            self._untraced.add(workload)

        updates = self.updates(training)
        needs = []
        for part in self._parts:
            if traced:
                step = traced.get(part.name, TracedStep(saved=0, peak=0, states=0, other_inputs=0))
            else:
                step = self._estimate(part, workload, length, gradient=updates.largest(part.weights))
            if training.gradient_checkpointing and self._is_checkpointed(part):
                # It keeps only its input, and saves the rest when it runs again.
                needs.append(StepNeed(step.states, max(step.peak, step.saved) + step.states + step.other_inputs))
            else:
                # Merged copies of experts are counted with those weights, as they may be in RAM.
                merged = updates.kept_copies(part.weights) if traced else 0
                # Without `use_cache=False`, the outputs of a forward pass hold its keys and values.
                keys_and_values = workload.rows * length * part.layer.key_values if part.layer else 0
                activations = max(step.saved - merged, 0) + keys_and_values
                needs.append(StepNeed(activations, max(step.peak - step.saved, 0)))
        return needs

    def _model_for(self, training: Training) -> "PreTrainedModel":
        """A copy of the model with its adapter, set up for such a step."""
        empty = self._empty
        model = copy.deepcopy(empty.adapted).train()
        if training.kind == "full" and empty.adapted is not empty.model:
            model.requires_grad_(True)
        if training.gradient_checkpointing and model.main_input_name == "input_ids":
            model.enable_input_require_grads()  # as `activation_checkpointing_enable` does
        for path, module in model.named_modules():
            if not module._modules and f"{name_in_base(path)}.weight" in empty.packed:
                module.register_forward_hook(save_input)
        return model

    def _is_checkpointed(self, part: "Part") -> bool:
        if part.name not in self._kinds:
            return False
        modules = self._empty.model.get_submodule(part.name).modules()
        return any(isinstance(module, GradientCheckpointingLayer) for module in modules)

    def _estimate(self, part: "Part", workload: Workload, length: int, gradient: int) -> TracedStep:
        """From the config. `gradient` is the largest that the part's backward pass makes."""
        model = self._empty.model
        config = model.config.get_text_config(decoder=True)
        itemsize = model.config.dtype.itemsize
        tokens = workload.rows * length
        hidden_size = getattr(config, "hidden_size", None) or 0
        states = tokens * hidden_size * itemsize
        logits = tokens * getattr(config, "vocab_size", 0) if model.get_output_embeddings() is not None else 0

        if part.layer:
            forward = workload.rows * part.layer.working(length, length, workload)
            saved = SAVED_COPIES * forward
            working = forward
        elif part.is_head:
            saved = states + logits * FLOAT32
            working = logits * FLOAT32 * (LOSS_COPIES - 1)
        else:
            saved = 2 * tokens * hidden_size * FLOAT32
            working = saved
        return TracedStep(saved, saved + working + gradient + logits * itemsize, states, other_inputs=0)
