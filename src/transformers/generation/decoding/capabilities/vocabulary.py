"""What a config tells of a vocabulary: whether a draft shares it, and which of its ids are no text."""

from typing import TYPE_CHECKING


if TYPE_CHECKING:
    from ....configuration_utils import PreTrainedConfig

# Embeddings are padded for speed, by a few rows.
MAX_PADDING_ROWS = 1024
MAX_PADDING_SHARE = 0.25
PLACEHOLDER_NAMES = ("image_token_id", "video_token_id", "audio_token_id")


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


def placeholder_ids(config: "PreTrainedConfig") -> set[int]:
    """The ids that stand for an image, a video or a sound in a prompt."""
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    ids = [getattr(each, name, None) for each in configs for name in PLACEHOLDER_NAMES]
    return {token for token in ids if isinstance(token, int)}
