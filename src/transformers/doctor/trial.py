"""A tiny random model, and what it generates on one device."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, Any

import torch

from .machine import gpu_count


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


LAYERS = 4
# Large weights keep the two best logits apart, and make the tokens depend on every layer.
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "eos_token_id": None,
}
# So long that pinned weights are copied for the prompt, and read in place after it
PROMPT_TOKENS = 130
NEW_TOKENS = 12
# As a share of the largest logit. It allows for TF32.
TOLERANCE = 0.02


def tiny_llama(layers: int = LAYERS) -> "PreTrainedModel":
    from ..models.llama import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=layers)).eval()


def tiny_mixture() -> "PreTrainedModel":
    """It has 8 experts in each layer, and a token takes 2."""
    from ..models.mixtral import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    return MixtralForCausalLM(MixtralConfig(**SIZES, num_hidden_layers=2)).eval()


class Trial:
    """Holds `model` to what a copy of it generates on the first GPU, or on the CPU if there is none."""

    def __init__(self, model: "PreTrainedModel") -> None:
        self.device = torch.device("cuda:0" if gpu_count() else "cpu")
        self._model = model
        self._prompt = torch.randint(3, model.config.vocab_size, (1, PROMPT_TOKENS)).to(self.device)
        self._expected = self._generate(copy.deepcopy(model).to(self.device))
        self.output: Any = None

    def mismatch(self, **options: Any) -> str | None:
        """Generates with the model as it is placed now, and says how the `output` differs, if it does."""
        self.output = self._generate(self._model, **options)
        if self.output.sequences.tolist() != self._expected.sequences.tolist():
            return "The tokens differ from those of one device."
        logits, expected = (torch.stack(output.logits).cpu() for output in (self.output, self._expected))
        error = float((logits - expected).abs().max() / expected.abs().max())
        return None if error <= TOLERANCE else f"The logits differ from those of one device by {error:.0%}."

    def _generate(self, model: "PreTrainedModel", **options: Any) -> Any:
        return model.generate(
            self._prompt,
            attention_mask=torch.ones_like(self._prompt),
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )


@contextmanager
def logged_warnings() -> Iterator[list[logging.LogRecord]]:
    """A path that steps aside gives its reason in a warning."""
    logger = logging.getLogger("transformers")
    handler = BufferingHandler(capacity=1000)
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
