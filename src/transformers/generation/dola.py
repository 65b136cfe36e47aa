"""DoLa: decoding by contrasting the final layer with a premature one (https://huggingface.co/papers/2309.03883)."""

import math
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import kl_div

from ..placement.hooks import execution_device
from .configuration_utils import GenerationConfig


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


# Only tokens at least this likely, relative to the final layer's best one, can be chosen.
PLAUSIBILITY = 0.1
# In a deep model, "low" and "high" look at this many layers from either end.
MAX_SPAN = 20


def validate_dola(model: "PreTrainedModel", generation_config: GenerationConfig) -> None:
    if generation_config.dola_layers is None:
        return
    if generation_config.num_beams > 1:
        raise ValueError(f"DoLa (`dola_layers`) does not work with beams: `num_beams={generation_config.num_beams}`.")
    if model.config.is_encoder_decoder:
        raise ValueError(
            f"DoLa (`dola_layers`) needs a decoder-only model, but {type(model).__name__} is an encoder-decoder."
        )
    if model.get_output_embeddings() is None:
        raise ValueError(f"DoLa (`dola_layers`) needs output embeddings, and {type(model).__name__} has none.")
    premature_layers(model.config, generation_config.dola_layers)


def premature_layers(config: Any, dola_layers: Any) -> list[int]:
    """The layers to choose from. Layer 0 is the embedding."""
    text_config = config.get_text_config(decoder=True)
    depth = text_config.num_hidden_layers
    span = depth // 2 if depth <= 2 * MAX_SPAN else MAX_SPAN
    name = dola_layers.strip().lower() if isinstance(dola_layers, str) else None
    if name == "low":
        # A tied head maps the embedding back to the input token, which tells nothing.
        is_tied = getattr(text_config, "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
        start = min(2, depth - 1) if is_tied else 0
        return list(range(start, span, 2)) or [start]
    if name == "high":
        return list(range(span if depth <= 2 * MAX_SPAN else depth - span, depth, 2))

    layers = list(dola_layers) if isinstance(dola_layers, (list, tuple, range)) else []
    if not layers or not all(isinstance(layer, Integral) and not isinstance(layer, bool) for layer in layers):
        raise ValueError(f'`dola_layers` must be "low", "high" or a list of layer indices, but is {dola_layers!r}.')
    if outside := [layer for layer in layers if not 0 <= layer < depth]:
        raise ValueError(
            f"`dola_layers` has {outside}, out of range for a model of {depth} layers: use 0 (the embedding) to "
            f"{depth - 1}."
        )
    return [int(layer) for layer in layers]


def contrast(head: torch.nn.Module, layers: list[int], outputs: Any, logits: torch.Tensor) -> torch.Tensor:
    """Scores for the final `logits`, against the premature layer that differs most from them, row by row."""
    device = execution_device(head)
    hidden = torch.stack([outputs.hidden_states[layer][:, -1].to(device) for layer in layers])
    # One call, so that an offloaded head is loaded once.
    premature = head(hidden)[..., : logits.shape[-1]].float().log_softmax(-1)  # [layers, batch, vocab]
    final = logits.log_softmax(-1)  # [batch, vocab]

    chosen = premature[0]
    if len(layers) > 1:
        final_at_head = final.to(device).expand_as(premature)
        mean = (final_at_head.exp() + premature.exp()) / 2
        divergence = kl_div(final_at_head, mean, reduction="none") + kl_div(premature, mean, reduction="none")
        chosen = premature.take_along_dim(divergence.nansum(-1).argmax(0)[None, :, None], dim=0)[0]

    implausible = final < final.amax(-1, keepdim=True) + math.log(PLAUSIBILITY)
    return (final - chosen.to(final.device)).masked_fill(implausible, -math.inf)


def dola_decoding(
    model: "PreTrainedModel", input_ids: torch.Tensor, generation_config: GenerationConfig, **kwargs: Any
) -> Any:
    """Greedy search or sampling on the contrasted scores."""
    layers = premature_layers(model.config, generation_config.dola_layers)
    # A list makes the model keep only those layers.
    kwargs["output_hidden_states"] = generation_config.output_hidden_states or layers
    return model._sample(
        input_ids,
        generation_config=generation_config,
        adjust_logits=partial(contrast, model.get_output_embeddings(), layers),
        **kwargs,
    )
