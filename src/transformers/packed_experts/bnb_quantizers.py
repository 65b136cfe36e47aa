"""Upstream's quantizers for bitsandbytes replace only linear layers. These also pack fused experts."""

from abc import abstractmethod
from typing import Any

import torch
from bitsandbytes.nn import Linear8bitLt
from torch import nn

from ..core_model_loading import ConversionOps, WeightConverter
from ..modeling_utils import PreTrainedModel
from ..quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from ..quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from ..quantizers.quantizer_bnb_8bit import Bnb8BitHfQuantizer
from ..quantizers.quantizers_utils import should_convert_module
from ..utils import logging
from .bnb_checkpoints import experts_with_scales, keys_of
from .bnb_cpu_layout import keep_plain_layout_under_adapters, layers_that_repack, undo_cpu_layout
from .bnb_formats import BnbFormat, EightBit, FourBit
from .bnb_loading import Deserialize, ExpertsConverter, Quantize, match_whole_names
from .bnb_saving import saving_converters, sparing_quantized_linears
from .bnb_state_dicts import load_scales_with_weights
from .layout import is_packable
from .module import PackedExperts, pack, packed_experts_in
from .plain_view import show_plain_experts
from .quantizer import PacksExperts, experts_to_pack


logger = logging.get_logger(__name__)

PROJECTIONS = ("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")


class BnbPacksExperts(PacksExperts):
    @property
    @abstractmethod
    def packing(self) -> BnbFormat: ...

    @abstractmethod
    def setting_against_packing(self) -> str | None:
        """A setting that asks for weights which are floats."""

    def _convert_model_for_quantization(self, model: nn.Module) -> None:
        """Upstream gives Llama 4 a module for each expert. That waits until the checkpoint is known to have them."""

    def _process_model_before_weight_loading(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if self.pre_quantized and _needs_a_module_per_expert(model, **kwargs):
            super()._convert_model_for_quantization(model)
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        if not self.pre_quantized:
            _warn_of_other_experts(model, self.modules_to_not_convert)
        if any(map(is_packable, model.modules())):
            for experts in self._chosen_experts(model, **kwargs).values():
                pack(experts, self.packing)

    def _chosen_experts(
        self,
        model: nn.Module,
        checkpoint_files: list[str] | None = None,
        state_dict: dict[str, Any] | None = None,
        key_mapping: dict[str, str] | None = None,
        distributed_config: Any = None,
        **kwargs: Any,
    ) -> dict[str, nn.Module]:
        keys = keys_of(checkpoint_files, state_dict) if self.pre_quantized else None
        if keys is not None:
            chosen = experts_with_scales(model, keys, self.packing, key_mapping)
            if chosen and distributed_config is not None:
                raise ValueError("Quantized experts cannot be sharded by a `distributed_config`. Use a `device_map`.")
            return chosen

        chosen = experts_to_pack(model, self.modules_to_not_convert)
        setting = "distributed_config" if distributed_config is not None else self.setting_against_packing()
        if chosen and setting is not None:
            logger.warning_once(
                f"The experts are not quantized, because of `{setting}`. Leave it out to quantize them."
            )
            return {}
        return chosen

    def get_quantize_ops(self) -> ConversionOps:
        return Quantize(self.packing, super().get_quantize_ops())

    def get_weight_conversions(self) -> list[WeightConverter]:
        converters = super().get_weight_conversions()
        for converter in converters:
            converter.operations = [Deserialize(self.packing, operation) for operation in converter.operations]
            match_whole_names(converter)
        return converters

    def update_weight_conversions(self, weight_conversions: list, model: nn.Module) -> list:
        conversions = super().update_weight_conversions(weight_conversions, model)
        if not packed_experts_in(model):
            return conversions
        for index, entry in enumerate(conversions):
            if not isinstance(entry, WeightConverter) or not entry.target_patterns[0].endswith(PROJECTIONS):
                continue
            if self.pre_quantized:
                conversions[index] = ExpertsConverter(entry, self.packing, self.serialized_names["weight"])
            else:
                show_plain_experts(entry)
        return conversions

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """The loader offers the dtype of the packed values for each tensor that goes into them, also for scales."""
        if isinstance(converter, ExpertsConverter) and dtype is not None and not dtype.is_floating_point:
            return None
        return super().get_new_dtype(converter, param, dtype)

    def postprocess_model(self, model: PreTrainedModel, **kwargs: Any) -> Any:
        if conversions := vars(model).get("_weight_conversions"):
            # A linear layer's `state_dict` is in the checkpoint's form, and `Deserialize` has no reverse.
            conversions = [entry for entry in conversions if not _deserializes(entry)]
            model._weight_conversions = sparing_quantized_linears(model, conversions)
        for owner in _models_with_packed_experts(model):
            conversions = vars(owner).get("_weight_conversions") or []
            owner._weight_conversions = conversions + saving_converters(owner, self.packing)
        for layer in layers_that_repack(model):
            layer.register_state_dict_pre_hook(undo_cpu_layout)
            keep_plain_layout_under_adapters()
        load_scales_with_weights(model)
        return super().postprocess_model(model, **kwargs)

    def _dequantize(self, model: nn.Module, dtype: torch.dtype) -> nn.Module:
        for owner in _models_with_packed_experts(model):
            del owner._weight_conversions
        self.unpack_experts(model, dtype)
        for layer in layers_that_repack(model):
            undo_cpu_layout(layer)
        return super()._dequantize(model, dtype=dtype)


class Bnb4BitExpertsQuantizer(BnbPacksExperts, Bnb4BitHfQuantizer):
    @property
    def packing(self) -> FourBit:
        config = self.quantization_config
        return FourBit(
            config.bnb_4bit_quant_type,
            config.bnb_4bit_use_double_quant,
            config.bnb_4bit_compute_dtype,
            config.bnb_4bit_quant_storage,
        )

    def setting_against_packing(self) -> str | None:
        # FSDP flattens a block's weights into one tensor of that dtype.
        return "bnb_4bit_quant_storage" if self.quantization_config.bnb_4bit_quant_storage.is_floating_point else None


class Bnb8BitExpertsQuantizer(BnbPacksExperts, Bnb8BitHfQuantizer):
    @property
    def packing(self) -> EightBit:
        return EightBit()

    def setting_against_packing(self) -> str | None:
        return "llm_int8_has_fp16_weight" if self.quantization_config.llm_int8_has_fp16_weight else None

    def postprocess_model(self, model: nn.Module, **kwargs: Any) -> Any:
        """A layer's first call takes the scales from its weight into its state. So tied layers need one state."""
        states: dict[int, Any] = {}
        for layer in model.modules():
            if isinstance(layer, Linear8bitLt):
                layer.state = states.setdefault(id(layer.weight), layer.state)
        return super().postprocess_model(model, **kwargs)


def _needs_a_module_per_expert(
    model: nn.Module, checkpoint_files: list[str] | None = None, state_dict: dict[str, Any] | None = None, **_: Any
) -> bool:
    if not any(type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for module in model.modules()):
        return False
    return not any(key.endswith(PROJECTIONS) for key in keys_of(checkpoint_files, state_dict) or ())


def _models_with_packed_experts(model: nn.Module) -> list[PreTrainedModel]:
    """A model inside another can be saved alone."""
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and packed_experts_in(part)]


def _deserializes(conversion: Any) -> bool:
    return isinstance(conversion, WeightConverter) and isinstance(conversion.operations[0], Deserialize)


def _warn_of_other_experts(model: nn.Module, skipped: list[str]) -> None:
    """Llama 4, DBRX and JetMoE fuse their experts in ways of their own."""
    classes = set()
    for path, module in model.named_modules():
        name = type(module).__name__
        if not name.endswith("Experts") or is_packable(module) or isinstance(module, PackedExperts):
            continue
        holders = [part for part in module.modules() if not isinstance(part, nn.Linear)]
        has_matrices = any(weight.ndim > 1 for part in holders for weight in part.parameters(recurse=False))
        if has_matrices and should_convert_module(path, skipped):
            classes.add(name)
    if classes:
        logger.warning_once(
            f"The experts in {', '.join(sorted(classes))} are not quantized, and keep their full size. bitsandbytes "
            "takes only linear layers, and experts whose class has `use_experts_implementation`. If they do not fit, "
            'pass `device_map="planned"`, which offloads them first.'
        )
