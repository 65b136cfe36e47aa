"""PEFT adapters in a plan: where their configs come from, and the weights that they add to a model."""

import copy
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..models.auto import AutoConfig
from ..utils import CONFIG_NAME, find_adapter_config_file, is_peft_available


if TYPE_CHECKING:
    from peft import PeftConfig

    from ..configuration_utils import PreTrainedConfig


DEFAULT_RANK = 16
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# What PEFT puts into the name of a module that it wraps or copies
WRAPPING = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)(?=\.|$)")


class Checkpoint(NamedTuple):
    """What `from_pretrained` finds under a name."""

    base: str
    config: "PreTrainedConfig"
    adapter: "PeftConfig | None"


def read_checkpoint(name_or_path: str | os.PathLike) -> Checkpoint:
    """Reads the config of a model, or those of an adapter and of its base."""
    name = os.fspath(name_or_path)
    adapter_file = None if os.path.isfile(name) else find_adapter_config_file(name)
    has_own_base = os.path.isfile(os.path.join(name, CONFIG_NAME))
    if adapter_file is None or (has_own_base and not is_peft_available()):
        return Checkpoint(name, AutoConfig.from_pretrained(name, trust_remote_code=False), None)

    require_peft(f"{name} is an adapter. Planning it")
    adapter = _read_adapter(adapter_file)
    base = name if has_own_base else adapter.base_model_name_or_path
    if not base:
        raise ValueError(f"The adapter {name} names no base model. Set `base_model_name_or_path` in {adapter_file}.")
    try:
        return Checkpoint(base, AutoConfig.from_pretrained(base, trust_remote_code=False), adapter)
    except (OSError, ValueError) as error:
        raise OSError(
            f"The base model of the adapter {name} is {base}, whose config cannot be read. "
            f"If it has moved, correct `base_model_name_or_path` in {adapter_file}. {error}"
        ) from error


def find_adapter(name_or_path: str | os.PathLike) -> "PeftConfig | None":
    """The config in the folder or the repository of an adapter, without a look at its base."""
    adapter_file = find_adapter_config_file(os.fspath(name_or_path))
    return None if adapter_file is None else _read_adapter(adapter_file)


def _read_adapter(file: str) -> "PeftConfig":
    from peft import PeftConfig

    try:
        return PeftConfig.from_pretrained(str(Path(file).parent))
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not the config of an adapter that this PEFT knows: {error}") from error


def require_peft(purpose: str) -> None:
    if not is_peft_available():
        raise ImportError(f"{purpose} needs PEFT: pip install peft")


def default_lora(has_packed_experts: bool) -> "PeftConfig":
    """The LoRA to plan for where none is given. Quantized experts cannot take one."""
    require_peft("Planning a LoRA")
    from peft import LoraConfig

    return LoraConfig(r=DEFAULT_RANK, target_modules=ATTENTION if has_packed_experts else "all-linear")


def lora_as_python(config: Any) -> str:
    """The call that builds the default LoRA."""
    modules = config.target_modules if isinstance(config.target_modules, str) else sorted(config.target_modules)
    return f"LoraConfig(r={config.r}, target_modules={modules!r})"


def active_adapters(model: nn.Module) -> list["PeftConfig"]:
    """The configs of the adapters that run in the layers of a loaded model."""
    configs = getattr(model, "peft_config", {})
    active = {name for _, layer in _adapter_layers(model) for name in layer.active_adapters}
    return [config for name, config in configs.items() if name in active]


def inject(model: Any, configs: list[Any], in_float32: bool) -> None:
    """Adds trainable adapters to a model on `meta`. `get_peft_model` keeps their matrices in float32."""
    from peft import inject_adapter_in_model
    from peft.tuners.tuners_utils import cast_adapter_dtype, set_adapter

    names = [f"planned_{index}" for index in range(len(configs))]
    for name, config in zip(names, configs):
        # Its warnings are about training and merging, and come again when the adapter is loaded.
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                inject_adapter_in_model(_without_values(config), model, name)
            except RuntimeError as error:
                kind = config.peft_type.value
                raise ValueError(
                    f"A {kind} adapter cannot be built without weights. Plan the loaded model."
                ) from error
        cast_adapter_dtype(model, name, autocast_adapter_dtype=in_float32)
    if len(names) > 1:
        set_adapter(model, names)
    for _, layer in _adapter_layers(model):
        if hasattr(layer, "get_delta_factors") and layer.get_param().ndim == 3:
            layer.forward = partial(_run_with_merged_experts, layer)


def _run_with_merged_experts(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Allocates as PEFT's layer around fused experts does. That one turns autocast off, which `meta` cannot."""
    weights = layer.get_base_layer()._parameters
    original = weights[layer.parameter_name]
    try:
        for name in layer.lora_A:
            left, right, _ = layer.get_delta_factors(name)
            weights[layer.parameter_name] = torch.baddbmm(weights[layer.parameter_name], left, right)
        return layer.base_layer(*args, **kwargs)
    finally:
        weights[layer.parameter_name] = original


def require_same_layers(config: Any) -> None:
    """Raises for an adapter that does more than add to the layers of its base."""
    if config.is_prompt_learning:
        raise ValueError(f"A {config.peft_type.value} adapter is not part of the model. Plan its base model.")
    if getattr(config, "layer_replication", None):
        raise ValueError("An adapter with `layer_replication` changes the model's layers, and cannot be planned.")


def _without_values(config: Any) -> "PeftConfig":
    """A copy that needs no weights to start from, as PiSSA and LoftQ do. PEFT also edits the one that it is given."""
    config = copy.deepcopy(config)
    config.inference_mode = False
    if isinstance(getattr(config, "init_lora_weights", None), str):
        config.init_lora_weights = True
    return config


def adapter_tensors(adapted: nn.Module) -> dict[str, Tensor]:
    """By name, what adapters have added to a model. A tensor that several layers share comes once."""
    names: dict[Tensor, str] = {}
    for path, layer in _adapter_layers(adapted):
        for attribute in (*layer.adapter_layer_names, *layer.other_param_names):
            holder = attrgetter(attribute)(layer) if "." in attribute else getattr(layer, attribute, None)
            if isinstance(holder, nn.Module):
                prefix = f"{path}.{attribute}"
                for name, tensor in [*holder.named_parameters(prefix), *holder.named_buffers(prefix)]:
                    names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def merged_weights(adapted: nn.Module) -> list[str]:
    """The names in the base of the `target_parameters`. Their layers run with a copy that has the LoRA added."""
    layers = [(path, layer) for path, layer in _adapter_layers(adapted) if hasattr(layer, "parameter_name")]
    return [f"{name_in_base(path)}.{layer.parameter_name}" for path, layer in layers]


def _adapter_layers(model: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((path, module) for path, module in model.named_modules() if hasattr(type(module), "adapter_layer_names"))


def sizes_by_module(tensors: dict[str, Tensor], base: nn.Module) -> Counter[str]:
    """The bytes of an adapter's tensors, by the module of `base` that they lie beside."""
    modules = dict(base.named_modules(remove_duplicate=False))
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        path = name_in_base(name)
        while path not in modules:
            path = path.rpartition(".")[0]
        # A module that only holds others is in no plan's map, so its first one with weights stands for it.
        holders = (holder for holder, module in modules[path].named_modules(prefix=path) if module._parameters)
        sizes[next(holders, path)] += tensor.nbytes
    return sizes


def name_in_base(name: str) -> str:
    """The name that a module or a weight had before PEFT wrapped it."""
    return WRAPPING.sub("", name)
