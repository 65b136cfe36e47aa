"""Writes the Python and the commands that use a plan."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .adapters import lora_as_python
from .footprint import Footprint


PLAN_FILE = "plan.json"
# What `--quantization` stands for
BNB_FLAGS = {
    "bnb-4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "bnb-8bit": {"load_in_8bit": True},
}
# `from_pretrained` and the server must be told these again.
FOR_LOADING = ("dtype", "quantization_config")


@dataclass(frozen=True)
class Recipe:
    python: list[str]
    # Empty if the command line cannot say it all
    commands: list[str]


def recipe_for(target: Footprint, draft: Footprint | None, given: Mapping[str, Any], is_loaded: bool) -> Recipe:
    """`given` has the arguments of `plan_placement` that are not at their defaults."""
    if is_loaded:
        return Recipe(["model.set_device_map(plan)", *_training(target, given)], [])
    return Recipe([*_python(target, draft, given), *_training(target, given)], _commands(target, draft, given))


def _python(target: Footprint, draft: Footprint | None, given: Mapping[str, Any]) -> list[str]:
    arguments = [repr(target.name)]
    if draft is not None:
        arguments.append(f"assistant={draft.name!r}")
    arguments += _keywords(given)
    loading = _keywords({name: value for name, value in given.items() if name in FOR_LOADING})

    lines = ["import transformers", f"plan = transformers.plan_placement({', '.join(arguments)})"]
    lines.append(f"model = {_loading_call(target, ['device_map=plan', *loading])}")
    if draft is not None:
        dtype = _keywords({name: value for name, value in given.items() if name == "dtype"})
        lines.append(f"draft = {_loading_call(draft, ['device_map=plan.assistant_device_map', *dtype])}")
    return lines


def _training(target: Footprint, given: Mapping[str, Any]) -> list[str]:
    """What a plan for training counts on, and does not do by itself."""
    lines = ["model.activation_checkpointing_enable()"] if given.get("gradient_checkpointing") else []
    if (lora := target.empty.default_adapter) is not None:
        lines += ["import peft", f"model = peft.get_peft_model(model, peft.{lora_as_python(lora)})"]
    elif _is_peft_config(given.get("training")):
        lines += ["import peft", "model = peft.get_peft_model(model, lora_config)"]
    return lines


def _is_peft_config(value: Any) -> bool:
    return hasattr(value, "peft_type")


def _loading_call(model: Footprint, keywords: list[str]) -> str:
    return f"transformers.{type(model.model).__name__}.from_pretrained({', '.join([repr(model.name), *keywords])})"


def _keywords(arguments: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_as_python(value)}" for name, value in arguments.items()]


def _as_python(value: Any) -> str:
    if isinstance(value, torch.dtype):
        return repr(_as_text(value))
    if hasattr(value, "quant_method"):
        settings = _bnb_settings(value)
        if settings is not None:
            return f"transformers.BitsAndBytesConfig({', '.join(_keywords(settings))})"
        return "quantization_config"  # the user's own variable
    if _is_peft_config(value):
        return "lora_config"
    return repr(value)


def _commands(target: Footprint, draft: Footprint | None, given: Mapping[str, Any]) -> list[str]:
    flags = {name: _flag(name, value) for name, value in given.items()}
    if not all(flags.values()):
        return []
    planning = ["transformers", "placement", target.name]
    serving = ["transformers", "serve", target.name, "--device-map", PLAN_FILE]
    if draft is not None:
        planning += ["--assistant", draft.name]
        serving += ["--assistant-model", draft.name]
    for name, words in flags.items():
        planning += words
        if name in FOR_LOADING:
            serving += words
    writing = f"{shlex.join(planning)} --json > {PLAN_FILE}"
    is_served = target.model.can_generate() and not target.model.config.is_encoder_decoder and "training" not in given
    return [writing, shlex.join(serving)] if is_served else [writing]


def _flag(name: str, value: Any) -> list[str]:
    """The words of a command for one argument, or none if there are none."""
    if name == "quantization_config":
        return next((["--quantization", flag] for flag, each in BNB_FLAGS.items() if each == _bnb_settings(value)), [])
    if _is_peft_config(value):
        return []
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{option}" if value else f"--no-{option}"]
    return [f"--{option}", _as_text(value)]


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{device}={size}" for device, size in value.items())
    return str(value).removeprefix("torch.")


def _bnb_settings(config: Any) -> dict[str, Any] | None:
    """Those that are not at their defaults, or None for another format."""
    if type(config).__name__ != "BitsAndBytesConfig":
        return None
    return {name: value for name, value in config.to_diff_dict().items() if not name.startswith("_")}
