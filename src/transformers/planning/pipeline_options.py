"""Hands the placement's arguments of `pipeline()` to `from_pretrained`."""

from typing import Any

from ..placement.device_maps import checked_assistant_device
from .requests import ComingDraft, is_planned


LOADING_OPTIONS = ("offload_pinned", "expert_cache", "max_memory", "offload_folder")


def loading_options(model: Any, model_kwargs: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What loading `model` needs beside `model_kwargs`. It takes that out of `kwargs`, which are for the pipeline."""
    options = {}
    for name in [name for name in LOADING_OPTIONS if name in kwargs]:
        if not isinstance(model, str):
            raise ValueError(f"`{name}` is for loading, and the model is loaded. Pass it to `model.set_device_map`.")
        if name in model_kwargs:
            raise ValueError(f"`{name}` is given twice: to `pipeline` and in its `model_kwargs`.")
        options[name] = kwargs.pop(name)

    draft = kwargs.get("assistant_model")
    if is_planned(model_kwargs.get("device_map")) and isinstance(draft, str):
        device = kwargs.get("assistant_device")
        device = None if device is None else checked_assistant_device(device, draft)
        options["_coming_draft"] = ComingDraft(draft, device)
    return options
