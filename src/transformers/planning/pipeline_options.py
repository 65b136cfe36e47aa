"""Hands the placement's arguments of `pipeline()` to `from_pretrained`."""

from typing import Any

from torch import nn

from ..placement.choices import choices_of
from ..placement.device_maps import checked_assistant_device
from ..placement.hooks import models_in
from .requests import ComingDraft, is_planned


LOADING_OPTIONS = ("offload_pinned", "expert_cache", "max_memory", "offload_folder")


def loading_options(model: Any, device: Any, model_kwargs: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What loading `model` needs beside `model_kwargs`. It takes that out of `kwargs`, which are for the pipeline."""
    if is_planned(device):
        raise ValueError('"planned" is no device. Pass `device_map="planned"`.')
    if device is None and isinstance(model, nn.Module) and _is_planned_on_one_device(model):
        kwargs["device"] = model.device  # or one that was planned onto the CPU would go to a GPU

    options = {}
    for name in [name for name in LOADING_OPTIONS if name in kwargs]:
        if not isinstance(model, str):
            raise ValueError(f"`{name}` is for loading, and the model is loaded. Pass it to `model.set_device_map`.")
        if name in model_kwargs:
            raise ValueError(f"`{name}` is given twice: to `pipeline` and in its `model_kwargs`.")
        options[name] = kwargs.pop(name)

    draft = kwargs.get("assistant_model")
    if is_planned(model_kwargs.get("device_map")) and isinstance(draft, str):
        written = kwargs.get("assistant_device")
        draft_device = None if written is None else checked_assistant_device(written, draft)
        options["_coming_draft"] = ComingDraft(draft, draft_device)
    return options


def _is_planned_on_one_device(model: nn.Module) -> bool:
    return any(map(choices_of, models_in(model))) and getattr(model, "hf_device_map", None) is None
