"""Makes a draft's runner, on a new cache, on a static one for a compiled draft, or on the user's `assistant_cache`."""

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ....cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from ....placement.cache_placement import move_cache_to_layers
from ....utils import logging
from ...configuration_utils import CompileConfig, GenerationConfig
from ..graphs.session import Replay
from ..runners.caches import clear, layers_of
from ..runners.inputs import Inputs
from ..runners.runner import Forward, Kernel, Runner
from ..runners.token_buffer import shared_length


if TYPE_CHECKING:
    from ....modeling_utils import PreTrainedModel

logger = logging.get_logger(__name__)

WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


@dataclass(frozen=True)
class DraftRunners:
    model: "PreTrainedModel"
    prompt: Tensor
    # The draft's other inputs for the prompt, without a cache
    kwargs: dict[str, Any]
    config: GenerationConfig
    max_length: int
    users_cache: Cache | None = None
    replay: Replay | None = None
    kernel: Kernel | None = None
    # Whether it may follow a generation config that asks for a static cache or for compilation
    may_compile: bool = False
    runs_in_a_thread: bool = False

    def first(self) -> Runner:
        if self.users_cache is not None:
            self._resume(self.users_cache)
            return self._runner(self.users_cache)
        if self.may_compile and (cache := self._static_cache()) is not None:
            return self._runner(cache, self._compiled(cache))
        return self._runner(empty_cache(self.model, self._has_encoder))

    def restarted(self) -> Runner:
        """For a text that the present cache cannot go back to."""
        if self.replay is not None:
            self.replay.give_back(copies_back=False)
        return self._runner(empty_cache(self.model, self._has_encoder))

    def close(self, runner: Runner, fed_text: Callable[[], Tensor]) -> None:
        cache = self.users_cache
        if cache is None:
            runner.release(None)
        elif runner.cache is cache:
            runner.release(fed_text())
            if runner.is_prefilled:
                cache._draft_ids = runner.ids
        else:  # the model has made itself another
            runner.release(None)
            clear(cache)

    @property
    def _has_encoder(self) -> bool:
        return self.kwargs.get("encoder_outputs") is not None

    def _inputs(self) -> Inputs:
        return Inputs(self.model, self.kwargs, self.prompt.shape[1], self.config)

    def _runner(self, cache: Cache, compiled: Forward | None = None) -> Runner:
        return Runner(
            self.model,
            self.prompt,
            self.kwargs | {"cache": cache},
            self.config,
            is_users_cache=cache is self.users_cache,
            replay=self.replay,
            compiled=compiled,
            kernel=self.kernel,
        )

    def _resume(self, cache: Cache) -> None:
        """Keeps what `cache` holds of the prompt. An edited conversation costs the draft its later part, no more."""
        held = int(cache.get_seq_length())
        # The ids stay on the cache, so that a copy of it has them too. One that the user has filled is trusted.
        held_ids = getattr(cache, "_draft_ids", self.prompt)[:, :held]
        inputs = self._inputs()
        is_foreign = len(held_ids) != len(self.prompt) or inputs.offset or inputs.have_side_inputs
        shared = 0 if is_foreign else shared_length(held_ids, self.prompt[:, :-1])
        can_crop = shared > 0 and all(type(layer) is DynamicLayer for layer in layers_of(cache))
        if shared < held and can_crop:
            cache.crop(shared - held)
        elif shared < held:
            clear(cache)
        move_cache_to_layers(self.model, cache)
        cache._draft_ids = self.prompt[:, :shared]

    def _static_cache(self) -> Cache | None:
        max_cache_len = self.model.generation_config.max_cache_len or 0
        length = max(self.max_length + self._inputs().offset, max_cache_len)
        cache = self.model._prepare_static_cache("static", len(self.prompt), length, None, self.kwargs)
        if cache.is_croppable and (type(cache) is EncoderDecoderCache) == self._has_encoder:
            return cache
        logger.warning_once(
            "The assistant model runs uncompiled: it cannot draft with a static cache of this length. Pass "
            "`use_cuda_graph=True`, which needs no compiler."
        )
        return None

    def _compiled(self, cache: Cache) -> Forward | None:
        config = copy.copy(self.model.generation_config)
        if not self.model._valid_auto_compile_criteria(self.kwargs | {"cache": cache}, config):
            return None
        compiling = config.compile_config or CompileConfig()
        if self.runs_in_a_thread:  # torch keeps CUDA graphs for the main thread only
            compiling = _without_cuda_graphs(compiling)
        return self.model.get_compiled_call(compiling)


def asks_to_be_compiled(model: "PreTrainedModel") -> bool:
    config = model.generation_config
    return config.cache_implementation == "static" or config.compile_config is not None


def empty_cache(model: "PreTrainedModel", has_encoder: bool) -> Cache:
    cache = DynamicCache(config=model.config)
    return EncoderDecoderCache(cache, DynamicCache(config=model.config)) if has_encoder else cache


def _without_cuda_graphs(config: CompileConfig) -> CompileConfig:
    options = config.options
    if options:
        options = {name: value for name, value in options.items() if name != "triton.cudagraphs"}
    return dataclasses.replace(config, mode=WITHOUT_CUDA_GRAPHS.get(config.mode, config.mode), options=options)
