"""Loads a draft, and finds out whether a target can take it."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

import transformers

from ...generation.decoding.capabilities.vocabulary import shares_vocabulary
from ...generation.decoding.validation import validate_drafting
from ...utils import cached_file
from .drafting import ServedDraft
from .model_manager import ModelLoader
from .tokenizer import tokenizer_of
from .utils import parse_model_id


if TYPE_CHECKING:
    from ...modeling_utils import PreTrainedModel


def load_draft(loader: ModelLoader, name: str, device_map: dict[str, Any], **options: Any) -> "PreTrainedModel":
    """`loader` is the target's, whose quantization and attention need not suit the draft."""
    plain = ModelLoader(trust_remote_code=loader.trust_remote_code)
    return plain._load_model(name, dtype=loader.dtype, device_map=device_map, **options)


def draft_tokenizer(loader: ModelLoader, name: str, config: Any, target_config: Any, processor: Any) -> Any:
    """None where the draft takes the target's ids, as `generate()` insists when the two have as many rows."""
    if config.get_text_config().vocab_size == target_config.get_text_config().vocab_size:
        return None
    seems_shared = shares_vocabulary(target_config, config)
    if not _has_tokenizer(name):
        if seems_shared:
            return None
        raise ValueError("it has another vocabulary than the model, and no tokenizer.")
    tokenizer = tokenizer_of(loader.load_processor(name))
    smaller, larger = sorted([tokenizer.get_vocab(), tokenizer_of(processor).get_vocab()], key=len)
    if seems_shared and smaller.items() <= larger.items():
        return None
    return tokenizer


def require_language_model(config: Any) -> None:
    """For the target and the draft alike. A draft that was made for one target need not generate alone."""
    architecture = getattr(transformers, (config.architectures or [""])[0], None)
    if architecture and not architecture.can_generate() and not config.model_type.endswith("_assistant"):
        raise ValueError(f"{architecture.__name__} does not generate text.")
    if config.is_encoder_decoder:
        raise ValueError(f"the server drafts with decoder-only models alone, and {config.model_type} has an encoder.")


def require_fit(target: "PreTrainedModel", draft: "PreTrainedModel | None") -> None:
    """Raises if `draft`, or lookup for None, cannot draft for `target`. The two need no weights."""
    validate_drafting(target, target.generation_config, {"assistant_model": draft})


def try_out(draft: ServedDraft, target: "PreTrainedModel", processor: Any) -> None:
    """Some pairs fail only when they run, which is better found now than by each request."""
    prompt = tokenizer_of(processor).encode("a test") or [0]
    ids = torch.tensor([prompt], device=target.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "tokenizer": processor}
    settings = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1}
    config, _ = target._prepare_generation_config(None, **settings)
    kwargs = draft.added_to(inputs | settings, config, target, len(prompt))
    # A thread keeps its OpenMP workers until it ends. With more workers than cores, all sleep between operations.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(target.generate, **kwargs).result()


def _has_tokenizer(name: str) -> bool:
    repo, revision, gguf_file = parse_model_id(name)
    files = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
    return gguf_file is not None or any(
        cached_file(repo, file, revision=revision, _raise_exceptions_for_missing_entries=False) for file in files
    )
