"""
Under continuous batching, lets each request be greedy or draw with its own temperature, top-k, top-p and seed.

A token is drawn by one random number that follows from the seed and the position. So a sample does not depend on the
other requests of the batch, nor on a draft.
"""

import copy
import random
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ....generation.configuration_utils import ContinuousBatchingConfig
from ....generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor
from ....generation.continuous_batching.requests import FutureRequestState
from ....generation.continuous_batching.utils import WorkloadHints


if TYPE_CHECKING:
    from ....generation.continuous_batching import ContinuousBatchingManager
    from ....modeling_utils import PreTrainedModel

# With these a setting does nothing. Upstream makes a processor only for one that does something.
NEUTRAL: dict[str, float] = {"temperature": 1.0, "top_k": 2**31 - 1, "top_p": 1.0}
NOT_NEUTRAL = {"temperature": 0.5, "top_k": 2, "top_p": 0.5}
GREEDY = -1
RANDOM_BITS = 24  # as many as float32 holds


def sampling_arguments(settings: dict[str, Any], seed: int) -> dict[str, Any]:
    """For `add_request`, from those of `generate()`."""
    if not settings.get("do_sample"):
        return {"draw_seed": ""}
    asked = {
        name: type(neutral)(settings[name]) for name, neutral in NEUTRAL.items() if settings.get(name) is not None
    }
    if asked.get("top_k") == 0:
        del asked["top_k"]
    return {"draw_seed": str(seed)} | {name: value for name, value in asked.items() if value != NEUTRAL[name]}


def manager_for_requests(
    model: "PreTrainedModel",
    draft_options: dict[str, Any],
    continuous_batching_config: ContinuousBatchingConfig,
    workload_hints: WorkloadHints | None,
) -> "ContinuousBatchingManager":
    config = copy.deepcopy(model.generation_config)
    config.update(do_sample=True, num_return_sequences=1, **NOT_NEUTRAL)
    manager = model.init_continuous_batching(config, continuous_batching_config, workload_hints, **draft_options)
    config.do_sample = False  # `_Draw` leaves one token

    batching = manager.continuous_batching_config
    is_compiled = batching.varlen_compile_config is not None or batching.decode_compile_config is not None
    may_skip = not is_compiled and not any(batching.cuda_graph_booleans)
    processors = manager.logit_processor
    for index, processor in enumerate(processors.logits_processor):
        if isinstance(processor, ContinuousBatchingLogitsProcessor):
            processors.logits_processor[index] = _OnRequest(processor, may_skip)
    processors.logits_processor.append(_Draw(may_skip))
    processors.tensors_required += 1
    processors._retrieve_processors_kwargs()
    return manager


def _is_made_up(request: FutureRequestState) -> bool:
    """Those of the warm-up and of the probe for memory must take all steps."""
    return "draw_seed" not in request.state.logit_processor_kwargs


class _OnRequest(ContinuousBatchingLogitsProcessor):
    """One of upstream's three, which by default does nothing. Outside a graph it then takes no time either."""

    def __init__(self, processor: ContinuousBatchingLogitsProcessor, may_skip: bool) -> None:
        self.supported_kwargs = processor.supported_kwargs
        self.ignored_kwargs = processor.ignored_kwargs
        (self._name,) = processor.supported_kwargs
        setattr(processor, self._name, NEUTRAL[self._name])
        self._processor = processor
        self._may_skip = may_skip
        self._skips = False

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        self._processor.fill_defaults(int32_tensor)

    def prepare_tensor_args(self, requests: list[FutureRequestState]) -> Tensor:
        is_asked = any(_is_made_up(each) or self._name in each.state.logit_processor_kwargs for each in requests)
        self._skips = self._may_skip and not is_asked
        return self._processor.prepare_tensor_args(requests)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        return scores if self._skips else self._processor(scores, tensor_arg)


class _Draw(ContinuousBatchingLogitsProcessor):
    """Raises the score of the drawn token above all others. A greedy request has the seed ""."""

    supported_kwargs = {"draw_seed": str}
    ignored_kwargs = ()

    def __init__(self, may_skip: bool) -> None:
        self._may_skip = may_skip
        self._skips = False

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.fill_(GREEDY)

    def prepare_tensor_args(self, requests: list[FutureRequestState]) -> Tensor:
        numbers = []
        for request in requests:
            seed = request.state.logit_processor_kwargs.get("draw_seed", "made up")
            source = f"{seed} at {request.state.position_offset}"
            numbers.append(random.Random(source).getrandbits(RANDOM_BITS) if seed else GREEDY)
        self._skips = self._may_skip and all(number == GREEDY for number in numbers)
        return torch.tensor(numbers, dtype=torch.int32, device="cpu")

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        if self._skips:
            return scores
        numbers = tensor_arg[: len(scores), None]
        probabilities = scores.softmax(-1)
        cumulative = probabilities.cumsum(-1)
        drawn = torch.searchsorted(cumulative, cumulative[:, -1:] * (numbers / 2**RANDOM_BITS), right=True)
        drawn = drawn.clamp(max=scores.shape[-1] - 1)
        # Rounding can land on a token that was ruled out.
        is_drawn = (numbers != GREEDY) & (probabilities.gather(1, drawn) > 0)
        return scores.scatter(1, drawn, scores.gather(1, drawn).masked_fill(is_drawn, torch.inf))
