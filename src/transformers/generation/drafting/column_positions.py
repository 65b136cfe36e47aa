"""Gives shifted rows their own positions in models that take none and count columns, as BART and its kin do."""

import functools
import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def column_embedding(model: Any) -> nn.Module | None:
    """The module that embeds the positions from the cache's length onward, if `model` has one."""
    embedding: Any = getattr(model.get_decoder(), "embed_positions", None)
    is_module = isinstance(embedding, nn.Module)
    return embedding if is_module and "cache_length" in _signature(embedding.__class__).parameters else None


@contextmanager
def positions_less(pads: list[int], embedding: nn.Module) -> Iterator[None]:
    """In this thread, `embedding` does not count the `pads` columns of each row."""
    thread = threading.get_ident()

    def shift(_: Any, args: tuple, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        if threading.get_ident() != thread:
            return output
        for pad in set(pads) - {0}:
            call = _signature(embedding.__class__).bind(embedding, *args, **kwargs)
            for name in ("cache_length", "position_ids"):
                if call.arguments.get(name) is not None:
                    call.arguments[name] = call.arguments[name] - pad
            has_pad = torch.tensor([each == pad for each in pads], device=output.device)
            output = embedding.forward(*call.args[1:], **call.kwargs).where(has_pad[:, None, None], output)
        return output

    with embedding.register_forward_hook(shift, with_kwargs=True):
        yield


@functools.cache
def _signature(embedding_class: Any) -> inspect.Signature:
    return inspect.signature(embedding_class.forward)
