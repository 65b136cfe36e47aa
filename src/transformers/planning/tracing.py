"""Runs the passes of a workload on a model without weights, to see what each part allocates."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..utils import logging
from .allocations import MAX_OPERATIONS, Kernels, Meter, NotTraceable
from .workload import Workload


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


logger = logging.get_logger(__name__)


class Traced(NamedTuple):
    """In bytes. `kept` outlives the pass, as a cache does, and `peak` is all else that is alive in the part."""

    kept: int
    peak: int


class Tracer:
    def __init__(self, model: "PreTrainedModel", kinds: dict[str, Any]) -> None:
        """`kinds` is by the name of each part that is a module. Of blocks with an equal one, only the first runs."""
        self.model = model
        self.kinds = kinds
        # A model that loops over tokens took too many operations for so many, and would for more.
        self._too_many_tokens = math.inf

    def trace(self, workload: Workload, length: int) -> dict[str, Traced]:
        """Leaves out the parts that cannot run without values, such as a loop over the experts that tokens chose."""
        found: dict[str, Traced] = {}
        for run in self._passes(workload, length):
            for name, figures in self._measured(run, workload.on_gpu).items():
                found[name] = Traced(*map(max, figures, found.get(name, figures)))
        return found

    def _passes(self, workload: Workload, length: int) -> Iterator[Callable[[Meter], Any]]:
        model = self.model
        rows = workload.rows
        if (pixels := image_shape(model.config)) and hasattr(model, "get_image_features"):
            yield lambda _: model.get_image_features(pixel_values=self._empty(workload.batch_size, *pixels)) and None
        if model.main_input_name == "pixel_values" and pixels and not model.can_generate():
            yield lambda _: model(pixel_values=self._empty(rows, *pixels)) and None
        elif model.config.is_encoder_decoder:
            yield lambda _: self._encode(workload, workload.batch_size, length) and None
            yield partial(self._decode, workload, length, workload.block)
        elif (chunk := workload.prefill_chunk_size or length) < length:
            yield partial(self._decode, workload, chunk, chunk)
            yield partial(self._decode, workload, length, chunk)
        else:
            yield partial(self._decode, workload, length, length)

    def _encode(self, workload: Workload, rows: int, length: int) -> Any:
        config = self.model.config
        encoder = self.model.get_encoder()
        if self.model.main_input_name == "input_features":
            return encoder(self._empty(rows, config.num_mel_bins, 2 * config.max_source_positions))
        return encoder(input_ids=_ids(rows, length), attention_mask=_mask(workload, rows, length))

    def _decode(self, workload: Workload, length: int, count: int, meter: Meter) -> Any:
        """The pass that takes the last `count` of `length` tokens. Returns its cache."""
        if length >= self._too_many_tokens:
            raise NotTraceable("it takes too many operations")
        try:
            return self._run_decoder(workload, length, count, meter)
        finally:
            if meter.operations > MAX_OPERATIONS:
                self._too_many_tokens = length

    def _run_decoder(self, workload: Workload, length: int, count: int, meter: Meter) -> Any:
        model = self.model
        rows = workload.rows
        options: dict[str, Any] = {"use_cache": True} if model.can_generate() else {}
        if keeps_last_logits(model):
            options["logits_to_keep"] = workload.block

        def run(start: int, end: int) -> Any:
            if not model.config.is_encoder_decoder:
                return model(input_ids=_ids(rows, end - start), attention_mask=_mask(workload, rows, end), **options)
            mask = _mask(workload, rows, length) if model.main_input_name == "input_ids" else None
            return model(decoder_input_ids=_ids(rows, end - start), attention_mask=mask, **options)

        if model.config.is_encoder_decoder:
            options["encoder_outputs"] = self._encode(workload, rows, length)
        if count < length:
            options["cache"] = run(0, length - count).cache
        if count < length or model.config.is_encoder_decoder:
            meter.events = []
        return run(max(length - count, 0), length).get("cache")

    def _measured(self, run: Callable[[Meter], Any], on_gpu: bool) -> dict[str, Traced]:
        meter = Meter()
        twins: dict[str, str] = {}
        try:
            with self._watched(meter, twins), torch.inference_mode(False), torch.no_grad(), Kernels(on_gpu), meter:
                cache = run(meter)
        except Exception as error:  # any model's code, on tensors that it was not written for
            logger.info(f"The working room of {type(self.model).__name__} is estimated from its config: {error}")
            return {}
        figures = {name: Traced(*each) for name, each in meter.figures().items()}
        del cache
        return figures | {name: figures[twin] for name, twin in twins.items() if name in figures and twin in figures}

    @contextmanager
    def _watched(self, meter: Meter, twins: dict[str, str]) -> Iterator[None]:
        firsts: dict[Any, tuple[str, tuple | None]] = {}

        def forward(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            meter.part = name
            states = args[0] if args else kwargs.get("hidden_states")
            if self.kinds[name] is None or not isinstance(states, Tensor):
                return type(module).forward(module, *args, **kwargs)
            twin, rest = firsts.get(kind := (self.kinds[name], states.shape), (name, None))
            if twin != name:
                twins[name] = twin
                return torch.empty_like(states) if rest is None else (torch.empty_like(states), *rest)
            output = type(module).forward(module, *args, **kwargs)
            if isinstance(output, (Tensor, tuple)):
                first, rest = (output, None) if isinstance(output, Tensor) else (output[0], output[1:])
                if getattr(first, "shape", None) == states.shape:
                    firsts[kind] = name, rest
            return output

        with ExitStack() as stack:
            stack.callback(firsts.clear)
            for module, name in {self.model.get_submodule(name): name for name in self.kinds}.items():
                module.forward = partial(forward, name, module)
                stack.callback(delattr, module, "forward")
            yield

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.model.config.dtype, device="meta")


def image_shape(config: Any) -> tuple[int, int, int] | None:
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None)
    return (getattr(vision, "num_channels", 3), side, side) if isinstance(side, int) else None


def keeps_last_logits(model: "PreTrainedModel") -> bool:
    return hasattr(model, "_supports_logits_to_keep") and model._supports_logits_to_keep()


def _ids(rows: int, length: int) -> Tensor:
    return torch.empty(rows, length, dtype=torch.long, device="meta")


def _mask(workload: Workload, rows: int, length: int) -> Tensor | None:
    """Several prompts are taken to be padded, which costs more."""
    return _ids(rows, length) if workload.batch_size > 1 else None
