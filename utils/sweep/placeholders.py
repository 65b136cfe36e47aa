"""The tokens that stand for an image or a recording in the prompt."""

import inspect
from collections.abc import Callable

from sweep.media import FRAMES, SIDE, Inputs, setting
from transformers import PreTrainedModel


# For models that cannot be asked for their tower's output.
COUNTS: dict[str, Callable[[PreTrainedModel], int]] = {
    "blip-2": lambda model: model.config.num_query_tokens,
    "fuyu": lambda model: SIDE**2,
    "granite4_vision": lambda model: 10,  # Two pooled 2x2 tiles, and a token after each row of the second.
    "instructblip": lambda model: model.config.num_query_tokens,
    "instructblipvideo": lambda model: model.config.num_query_tokens,
    "kosmos-2": lambda model: model.config.latent_query_num,
    "kosmos-2.5": lambda model: model.config.latent_query_num,
    "mllama": lambda model: 1,
    "musicflamingo": lambda model: FRAMES // 4,
    "qwen2_audio": lambda model: FRAMES // 4,
    "phi4_multimodal": lambda model: 13,  # Two pooled 2x2 crops, a token after each row, and a separator.
}
# For models that mark the positions with a mask, or keep the id outside their config.
UNNAMED_ID = 60
HAS_UNNAMED_ID = {"chameleon", "emu3", "kosmos-2", "kosmos-2.5"}


def placeholder_id(model: PreTrainedModel, media: Inputs) -> int | None:
    if model.config.model_type in HAS_UNNAMED_ID:
        return UNNAMED_ID
    modality = "video" if model.config.model_type == "instructblipvideo" else _modality(media)
    names = (f"{modality}_token_id", f"{modality}_token_index", f"{modality}_patch_id")
    own_ids = (getattr(model.config, name, None) for name in names)
    return next((token_id for token_id in own_ids if token_id is not None), setting(model, *names))


def placeholder_ids(model: PreTrainedModel, media: Inputs) -> list[int]:
    """One placeholder for each embedding that the tower makes of `media`."""
    token_id = placeholder_id(model, media)
    if not media or token_id is None:
        return []
    count = COUNTS.get(model.config.model_type)
    ids = [token_id] * (count(model) if count else _count_embeddings(model, media))
    if model.config.model_type == "ovis2_5":
        return [model.config.image_start_token_id, *ids, model.config.image_end_token_id]
    if model.config.model_type.endswith("omni_thinker"):
        return [model.config.vision_start_token_id, *ids]
    return ids


def _modality(media: Inputs) -> str:
    return "audio" if "input_features" in media or "input_values" in media else "image"


def _count_embeddings(model: PreTrainedModel, media: Inputs) -> int:
    getter = f"get_{_modality(media)}_features"
    get_features = next(
        getattr(owner, getter) for owner in (model.base_model, *model.modules()) if hasattr(owner, getter)
    )
    accepted = inspect.signature(get_features).parameters
    features = get_features(**{name: tensor for name, tensor in media.items() if name in accepted})
    features = getattr(features, "pooler_output", features)
    return sum(part.numel() // part.shape[-1] for part in features)
