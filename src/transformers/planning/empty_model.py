"""A model without weights, built as `from_pretrained` would build it, and the bytes that each weight will take."""

import copy
import importlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..integrations.accelerate import compute_module_sizes
from ..models.auto import modeling_auto
from ..placement.places import Place
from ..quantizers.auto import AutoHfQuantizer
from ..utils import ContextManagers, logging
from . import adapters
from .matrices import PackedSize
from .quantization import Quantization


if TYPE_CHECKING:
    from peft import PeftConfig

    from ..modeling_utils import PreTrainedModel


logger = logging.get_logger(__name__)

GENERATING = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
# For the formats that only their own library can size
PACKAGES = {
    "aqlm": "'aqlm[gpu,cpu]'",
    "auto-round": "auto-round",
    "eetq": "kernels",
    "fouroversix": "fouroversix",
    "fp_quant": "fp_quant",
    "higgs": "flute-kernel fast_hadamard_transform",
    "hqq": "hqq",
    "quanto": "optimum-quanto",
    "quark": "amd-quark",
    "sinq": "sinq",
    "spqr": "'spqr_quant[gpu]'",
    "torchao": "torchao",
    "vptq": "vptq",
}
DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def parse_dtype(dtype: Any) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if dtype is None or name == "auto":
        return None
    parsed = getattr(torch, DTYPE_NAMES.get(name, name), None)
    if not isinstance(parsed, torch.dtype) or not parsed.is_floating_point or parsed.itemsize < 2:
        raise ValueError(f"{dtype!r} is not a dtype to compute in. Use float32, float16 or bfloat16.")
    return parsed


@dataclass(frozen=True)
class Unloaded:
    """A model that `from_pretrained` is about to load. Its class may be remote code."""

    kind: Any
    config: Any
    name: str
    # The folder of an adapter that is loaded with it
    adapter: str | None = None

    def __str__(self) -> str:
        return self.name


class EmptyModel:
    """
    Attributes:
        model: Not quantized, so that it can be traced.
        sizes: By weight name, as it runs on the GPUs of `budgets`. A tied weight counts under its source alone.
        packed: By name, the sizes of the quantized weights in more detail.
        adapted: `model` as it runs, with PEFT's layers. Without an adapter it is `model` itself.
        adapter_sizes: Those of `sizes` that stand for adapters. Each is all that they add to one module.
        adapter_in_file: Of `adapter_sizes`, what `from_pretrained` reads. It holds those bytes twice while it does.
        trained_by_adapter: By name in `sizes`, the bytes that get a gradient when the adapter is trained.
        merged: By name, the bytes of the weights that the adapter is added to anew in each pass.
        default_adapter: The LoRA that `needs_adapter` has added, or None.
    """

    def __init__(
        self,
        source: Any,
        dtype: torch.dtype | None,
        quantization_config: Any,
        budgets: Mapping[Place, int] | None = None,
        *,
        adapter: "PeftConfig | None" = None,
        needs_adapter: bool = False,
    ) -> None:
        """
        `source` is a loaded model, or the name of a model or of an adapter.

        `adapter` is added to the adapters that `source` has, and is then the one that runs. With `needs_adapter`, a
        model that has none gets the default LoRA.
        """
        saved_adapter = None
        if isinstance(source, nn.Module):
            source = _without_peft_wrapper(source)
            kind = type(source)
            config = copy.deepcopy(source.config)
            dtype = dtype or source.dtype
        elif isinstance(source, Unloaded):
            kind = source.kind
            config = copy.deepcopy(source.config)
            saved_adapter = adapters.find_adapter(source.adapter) if source.adapter else None
        else:
            source, config, saved_adapter = adapters.read_checkpoint(source)
            kind = _model_class(config)
        if isinstance(config.dtype, str):  # as `save_pretrained` leaves it
            config.dtype = parse_dtype(config.dtype)
        config.dtype = dtype or config.dtype or torch.float32
        saved = vars(config).pop("quantization_config", None)
        saved = saved or vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
        self.quantization = Quantization(saved, quantization_config)
        self.model = _built(kind, config).eval()
        self.plain_sizes = _sizes(self.model, None)

        packed = self.quantization.sizes(self.model, source, budgets)
        self.packed = self._packed_by_library() if packed is None else packed
        self.sizes = self.plain_sizes | {name: size.total for name, size in self.packed.items()}

        self.adapted = self.model
        self.adapter_sizes: Counter[str] = Counter()
        self.trained_by_adapter: dict[str, int] = {}
        self.merged: dict[str, int] = {}
        self.default_adapter: PeftConfig | None = None
        if isinstance(source, nn.Module):
            self._add_adapters_of(source)
        self.adapter_in_file: Counter[str] = Counter()
        if saved_adapter is not None:
            self._add_adapter(saved_adapter)
            self.adapter_in_file = self.adapter_sizes.copy()
        if adapter is not None:
            self._add_adapter(adapter)
        if needs_adapter and not self.trained_by_adapter:
            self.default_adapter = adapters.default_lora(bool(self._packed_experts()))
            self._add_adapter(self.default_adapter)

    def decoder_modules(self) -> set[nn.Module]:
        """Those that run for each decoded token. Some models call their head `decoder`."""
        decoder = self.model.get_decoder()
        is_a_stack = isinstance(decoder, nn.Module) and decoder._modules
        return {*(decoder if is_a_stack else self.model).modules(), self.model.get_output_embeddings()}

    def _packed_by_library(self) -> dict[str, PackedSize]:
        method = self.quantization.method
        try:
            quantizer = AutoHfQuantizer.from_config(self.quantization.config, pre_quantized=self.quantization.is_saved)
            quantizer.update_dtype(self.model.config.dtype)  # SINQ notes it
            return self._packed_by(quantizer)
        except (ImportError, NameError) as error:  # upstream's integrations import a library only if it is there
            advice = f"pip install {PACKAGES[method]}" if method in PACKAGES else str(error)
            raise ImportError(f"Planning a model in the {method} format needs its library: {advice}") from error

    def _packed_by(self, quantizer: Any) -> dict[str, PackedSize]:
        model = _built(type(self.model), copy.deepcopy(self.model.config), quantizer)
        by_module: dict[str, int] = {}
        for name, size in _sizes(model, quantizer).items():
            if size != self.plain_sizes.get(name):
                # What a quantizer adds to a module, or has in place of its weight, counts as that weight.
                name = name if name in self.plain_sizes else f"{name.rpartition('.')[0]}.weight"
                by_module[name] = by_module.get(name, 0) + size
        return {name: PackedSize(size) for name, size in by_module.items() if name in self.plain_sizes}

    def _add_adapters_of(self, loaded: nn.Module) -> None:
        tensors = adapters.adapter_tensors(loaded)
        self._count_adapter(tensors)
        configs = adapters.active_adapters(loaded)
        if not configs:
            return
        for config in configs:
            adapters.require_same_layers(config)
        try:
            self._run_with(configs, in_float32=any(tensor.dtype is torch.float32 for tensor in tensors.values()))
        except ValueError as error:  # such as VeRA, which PEFT builds only in a `PeftModel`
            logger.info(f"The working room is for the model without its adapter: {error}")
            self.trained_by_adapter = dict(self.adapter_sizes)

    def _add_adapter(self, config: "PeftConfig") -> None:
        adapters.require_same_layers(config)
        self._run_with([config], in_float32=True)
        tensors = adapters.adapter_tensors(self.adapted)
        if not self._packed_experts().isdisjoint(adapters.sizes_by_module(tensors, self.model)):
            raise ValueError(
                "The adapter targets quantized experts, which 'all-linear' and names such as 'down_proj' include. "
                f"Target other layers, such as {adapters.ATTENTION}, or leave the experts unquantized."
            )
        self._count_adapter(tensors)

    def _run_with(self, configs: list["PeftConfig"], in_float32: bool) -> None:
        """Makes these the adapters that run, and that are trained."""
        adapted = _built(type(self.model), copy.deepcopy(self.model.config))
        adapters.inject(adapted, configs, in_float32)
        self.adapted = adapted.eval()
        self.merged = {name: self.plain_sizes[name] for name in adapters.merged_weights(self.adapted)}

        added = adapters.adapter_tensors(self.adapted)
        trained = {name: weight for name, weight in self.adapted.named_parameters() if weight.requires_grad}
        own = adapters.sizes_by_module({name: added[name] for name in trained if name in added}, self.model)
        biases = {adapters.name_in_base(name): trained[name].nbytes for name in trained if name not in added}
        self.trained_by_adapter = biases | {f"{path}.adapter": size for path, size in own.items()}

    def _count_adapter(self, tensors: dict[str, Tensor]) -> None:
        """An empty buffer stands for them in each module, so that `model` keeps the names that a map uses."""
        for path, size in adapters.sizes_by_module(tensors, self.model).items():
            self.model.get_submodule(path).register_buffer("adapter", torch.empty(0, device="meta"))
            self.adapter_sizes[f"{path}.adapter"] += size
        self.sizes |= self.adapter_sizes

    def _packed_experts(self) -> set[str]:
        """The modules that hold quantized fused experts."""
        return {name.rpartition(".")[0] for name in self.packed if self.model.get_parameter(name).ndim == 3}


def _without_peft_wrapper(model: Any) -> "PreTrainedModel":
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _model_class(config: Any) -> Any:
    """The checkpoint's own, else one that generates, else the bare model."""
    library = importlib.import_module("..", __package__)
    for name in config.architectures or ():
        if getattr(getattr(library, name, None), "config_class", None) is type(config):
            return getattr(library, name)
    classes = [mapping[type(config)] for mapping in GENERATING if type(config) in mapping]
    if classes:
        # Of a class for the whole encoder-decoder and one for its decoder, the first comes later in `GENERATING`.
        return classes[-1 if config.is_encoder_decoder else 0]
    if type(config) not in modeling_auto.MODEL_MAPPING:
        raise ValueError(f"The config of this {config.model_type} model names no class in `architectures`.")
    bare = modeling_auto.MODEL_MAPPING[type(config)]
    return bare[0] if isinstance(bare, tuple) else bare


def _built(kind: Any, config: Any, quantizer: Any = None) -> Any:
    with ContextManagers(kind.get_init_context(config.dtype, quantizer is not None, False, None)):
        model = kind(config)
        if quantizer is not None:
            quantizer.preprocess_model(model=model, dtype=config.dtype, device_map=None, checkpoint_files=None)
    return model


def _sizes(model: "PreTrainedModel", quantizer: Any) -> dict[str, int]:
    sizes = compute_module_sizes(model, quantizer, only_modules=False)[0]
    kept_in_float32 = model._get_dtype_plan(model.config.dtype)
    weights = {}
    for name, weight in [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]:
        weights[name] = int(sizes.get(name, 0))
        if weights[name] == weight.numel() * 2 and any(f".{part}." in f".{name}." for part in kept_in_float32):
            weights[name] *= 2
    return weights
