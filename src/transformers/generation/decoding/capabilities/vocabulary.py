"""Whether a draft can do without a tokenizer of its own."""

from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from ....configuration_utils import PreTrainedConfig

# Embeddings are padded for speed, by a few rows.
MAX_PADDING_ROWS = 1024
MAX_PADDING_SHARE = 0.25


def shares_vocabulary(config: "PreTrainedConfig", assistant_config: "PreTrainedConfig") -> bool:
    """Whether two models seem to have one tokenizer. A wrong guess makes a useless draft, and never a wrong token."""
    first = config.get_text_config()
    second = assistant_config.get_text_config()
    smaller, larger = sorted([first.vocab_size, second.vocab_size])
    if smaller == larger:
        return True
    is_padding = larger - smaller <= min(MAX_PADDING_ROWS, MAX_PADDING_SHARE * larger)
    names = ("bos_token_id", "eos_token_id")
    return is_padding and any(getattr(first, name, None) == getattr(second, name, None) for name in names)
