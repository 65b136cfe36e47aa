"""Keeps an MXFP4 checkpoint packed where the Hub's kernels are missing, or cannot reach the experts."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..core_model_loading import WeightRenaming
from ..integrations.accelerate import _get_device_map, get_device
from ..integrations.hub_kernels import _kernels_enabled
from ..quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from ..utils import is_kernels_available, is_triton_available, logging
from .module import pack, packed_experts_in
from .mxfp4_format import Mxfp4
from .quantizer import PacksExperts, experts_to_pack


logger = logging.get_logger(__name__)


class Mxfp4ExpertsQuantizer(PacksExperts, Mxfp4HfQuantizer):
    # Whether the model has `PackedExperts`. If not, this class leaves everything to upstream's.
    packs = False

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """For a checkpoint, upstream's check chooses to dequantize. That waits until the model is known."""
        if not self.pre_quantized:
            super().validate_environment(*args, **kwargs)

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> None:
        may_pack = self.pre_quantized and not self.quantization_config.dequantize
        if not may_pack or kwargs.get("distributed_config") is not None or not self._experts(model):
            self._leave_to_upstream(model, **kwargs)
            return
        if has_hub_kernels() and not self._offloads_experts(model, **kwargs):
            try:
                self._leave_to_upstream(model, **kwargs)
                return
            except OSError as error:  # it fetches the kernels before it changes the model
                logger.warning_once(
                    f"MXFP4 runs without the Hub's kernels, which could not be loaded: {error}. Load it once with "
                    "the Hub in reach, after `pip install -U kernels`."
                )
        self._pack(model)
        self.packs = True

    def _leave_to_upstream(self, model: nn.Module, **kwargs: Any) -> None:
        if self.pre_quantized:
            super().validate_environment()
        super()._process_model_before_weight_loading(model, **kwargs)

    def _experts(self, model: nn.Module) -> dict[str, nn.Module]:
        skipped = self.get_modules_to_not_convert(
            model, self.quantization_config.modules_to_not_convert, model._keep_in_fp32_modules
        )
        # The format is defined for gpt-oss's layout.
        return {path: experts for path, experts in experts_to_pack(model, skipped).items() if experts.is_transposed}

    def _pack(self, model: nn.Module) -> None:
        for experts in self._experts(model).values():
            pack(experts, Mxfp4())

    def _offloads_experts(
        self,
        model: nn.Module,
        device_map: Mapping[str, Any] | str | None = None,
        max_memory: dict | None = None,
        **kwargs: Any,
    ) -> bool:
        """The Hub's kernels keep their weights in objects that stay on a GPU, whatever the map says."""
        if device_map is None:
            return False
        if isinstance(device_map, str):
            packed_model = copy.deepcopy(model)
            self._pack(packed_model)
            device_map = _get_device_map(packed_model, device_map, copy.copy(max_memory), self)
        assert isinstance(device_map, Mapping)
        places = {str(get_device(device_map, f"{path}.down_proj")) for path in self._experts(model)}
        return "disk" in places or ("cpu" in places and torch.cuda.is_available())

    def update_weight_conversions(self, weight_conversions: list, model: nn.Module) -> list:
        if not self.packs:
            return super().update_weight_conversions(weight_conversions, model)
        # Renamings alone, so that weights on disk are mapped from the checkpoint, and a save undoes them.
        renamings = []
        for path, experts in packed_experts_in(model).items():
            for projection in experts.projections:
                name = f"{path.removeprefix(f'{model.base_model_prefix}.')}.{projection}"
                renamings.append(WeightRenaming(re.escape(f"{name}_blocks"), name))
        return weight_conversions + renamings

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict | None, dict]:
        return (None, {}) if self.packs else super().get_state_dict_and_metadata(model)

    @property
    def is_trainable(self) -> bool:
        return self.packs or super().is_trainable

    def _dequantize(self, model: nn.Module, dtype: torch.dtype) -> nn.Module:
        if not self.packs:
            return super()._dequantize(model, dtype=dtype)
        self.unpack_experts(model, dtype)
        return model


def has_hub_kernels() -> bool:
    """Whether their requirements are met. They may still fail to download."""
    if not is_kernels_available() or not _kernels_enabled():
        return False
    if torch.cuda.is_available():
        return is_triton_available("3.4.0") and torch.cuda.get_device_capability() >= (7, 5)
    return is_triton_available("3.5.0")
