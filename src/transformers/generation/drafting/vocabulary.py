"""Whether a draft can do without a tokenizer of its own."""

from typing import Any


# Embeddings are padded for speed, by a few rows.
MAX_PADDING_ROWS, MAX_PADDING_SHARE = 1024, 0.25


def shares_vocabulary(config: Any, assistant_config: Any) -> bool:
    """Whether two models seem to have one tokenizer. A wrong guess makes a useless draft, and never a wrong token."""
    first, second = config.get_text_config(), assistant_config.get_text_config()
    smaller, larger = sorted([first.vocab_size, second.vocab_size])
    if smaller == larger:
        return True
    is_padding = larger - smaller <= min(MAX_PADDING_ROWS, MAX_PADDING_SHARE * larger)
    names = ("bos_token_id", "eos_token_id")
    return is_padding and any(getattr(first, name, None) == getattr(second, name, None) for name in names)
