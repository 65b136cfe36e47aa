"""Tiny checkpoints and maps on disk."""

import functools
import json
from pathlib import Path

from ..placement_utils import blurred, scratch_folder, tiny_model, tiny_tokenizer


def saved(model, tokenizer=None):
    folder = scratch_folder()
    if model.can_generate():
        model.generation_config.eos_token_id = None
    model.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def target(architecture="llama"):
    return saved(tiny_model(architecture), tiny_tokenizer())


@functools.cache
def draft(architecture="llama", noise=0.05):
    """It has no tokenizer, and needs none."""
    return saved(blurred(tiny_model(architecture), noise))


def json_file(content, encoding="utf-8"):
    path = Path(scratch_folder()) / "map.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding=encoding)
    return str(path)
