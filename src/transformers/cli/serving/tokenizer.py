"""The server loads a processor for a model that reads images or audio, and a bare tokenizer for any other."""

from typing import Any


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)
