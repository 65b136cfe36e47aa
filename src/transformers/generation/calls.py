"""What surrounds each call of `generate()`: its record, and the settings that the model's plan supplies."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..placement.call_record import current_record, recording
from ..placement.choices import REPLAY, Choices, choices_of
from ..placement.refusals import No
from .configuration_utils import GenerationConfig, GenerationMode
from .decoding.entry import check_replay


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel

PLANNED_FOR = "The model's placement was planned for"


def keeps_a_record(generate: Callable[..., Any]) -> Callable[..., Any]:
    """It also tells a call that runs out of memory what was planned."""

    @functools.wraps(generate)
    def recorded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with recording(self):
                return generate(self, *args, **kwargs)
        except torch.OutOfMemoryError as error:
            choices = choices_of(self)
            if choices is not None and choices.max_length and PLANNED_FOR not in str(error):
                error.args = (f"{error}\n{_how_to_plan_for_more(choices)}",)
            raise

    return recorded


def settle_fast_paths(
    model: "PreTrainedModel", config: GenerationConfig, mode: GenerationMode, custom_generate: Any, kwargs: dict
) -> None:
    """Fills in `config` what the caller and the model's own config have left open. `kwargs` are the caller's."""
    record = current_record()
    choices = choices_of(model)
    if choices is not None and custom_generate is None:
        if _is_open("prefill_chunk_size", config, kwargs) and _may_chunk(config):
            config.prefill_chunk_size = choices.prefill_chunk_size
        if choices.use_cuda_graph and _is_open("use_cuda_graph", config, kwargs):
            if config.cache_implementation is None and config.compile_config is None:
                config.use_cuda_graph = record.replay_is_planned = True
            else:
                record.decisions[REPLAY] = No("the call names a cache or a compiler", "Pass `use_cuda_graph=True` too")
    if getattr(config, "use_cuda_graph", None) is False:  # an old pickle lacks it
        record.decisions[REPLAY] = No("the call has `use_cuda_graph=False`", "Leave that out")

    record.prefill_chunk_size = config.prefill_chunk_size
    record.copies = max(config.num_beams or 1, config.num_return_sequences or 1)
    check_replay(model, config, mode, custom_generate)


def _is_open(name: str, config: GenerationConfig, kwargs: dict) -> bool:
    return name not in kwargs and getattr(config, name, None) is None


def _may_chunk(config: GenerationConfig) -> bool:
    """Chunks need a cache, and would return the states of the last one alone."""
    return bool(config.use_cache) and not config.output_attentions and not config.output_hidden_states


def _how_to_plan_for_more(choices: Choices) -> str:
    return (
        f"{PLANNED_FOR} batch_size={choices.batch_size} and max_length={choices.max_length} tokens, with the prompt. "
        "To plan for more, call `model.set_device_map(transformers.plan_placement(model, batch_size=..., "
        "max_length=...))`, or give the server `--max-model-len`."
    )
