"""Gives a call of `generate()` the settings that the model's plan has chosen."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..placement.call_record import current_record
from ..placement.choices import REPLAY, choices_of
from ..placement.refusals import No
from .configuration_utils import GenerationConfig, GenerationMode
from .decoding.capabilities.chunks import planned_chunk
from .decoding.entry import check_replay
from .unsound_settings import drop_unsound_settings


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


def settle_fast_paths(
    model: "PreTrainedModel",
    config: GenerationConfig,
    mode: GenerationMode,
    custom_generate: Any,
    main_input: Tensor | None,
    kwargs: dict,
) -> None:
    """Fills in `config` what the caller and the model's own config have left open. `kwargs` are the caller's."""
    inputs = {name: value for name, value in kwargs.items() if not hasattr(config, name)}
    if main_input is not None:
        inputs[model.main_input_name] = main_input
    drop_unsound_settings(model, config, inputs)

    record = current_record()
    choices = choices_of(model)
    if choices is not None and custom_generate is None:
        if _is_open("prefill_chunk_size", config, kwargs) and _may_chunk(config):
            config.prefill_chunk_size = planned_chunk(model, inputs)
        if choices.use_cuda_graph and _is_open("use_cuda_graph", config, kwargs):
            if config.cache_implementation is None and config.compile_config is None:
                config.use_cuda_graph = record.replay_is_planned = True
            else:
                record.decisions[REPLAY] = No("the call names a cache or a compiler", "Pass `use_cuda_graph=True` too")
    if getattr(config, "use_cuda_graph", None) is False:  # an old pickle lacks it
        record.decisions[REPLAY] = No("the call has `use_cuda_graph=False`", "Leave that out")

    record.prefill_chunk_size = config.prefill_chunk_size
    record.rows_per_prompt = max(config.num_beams or 1, config.num_return_sequences or 1)
    check_replay(model, config, mode, custom_generate)


def _is_open(name: str, config: GenerationConfig, kwargs: dict) -> bool:
    return name not in kwargs and getattr(config, name, None) is None


def _may_chunk(config: GenerationConfig) -> bool:
    """Chunks need a plain cache, and would return the states of the last one alone."""
    has_plain_cache = bool(config.use_cache) and config.cache_implementation in (None, "dynamic")
    return has_plain_cache and not config.output_attentions and not config.output_hidden_states
