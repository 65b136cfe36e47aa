"""`offload_pinned=True`: what the map puts on the CPU stays in locked RAM, and the model takes it to be on the GPU."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ...utils import logging
from ..captures import synchronize
from ..ram import bytes_in_files
from .pages import host_view, mapped_copy, require_ram


logger = logging.get_logger(__name__)

# Above so many tokens, a product reads its weight again and again.
MAX_TOKENS_IN_PLACE = 128
# By the name of a product: the places of its input and of its weight.
PRODUCTS = {"linear": (0, 1), "addmm": (1, 2), "matmul": (0, 1), "__matmul__": (0, 1), "mm": (0, 1)}


class PinnedWeight(nn.Parameter):
    """A copy of it would land on the GPU. That is wanted for a long pass, and not for a cast or a `deepcopy`."""

    def __new__(cls, data: Any = None, requires_grad: bool = True) -> Any:
        """For code that rebuilds a parameter by its type."""
        return nn.Parameter(data, requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = nn.Parameter(mapped_copy(on_host(self), self.device), self.requires_grad)
        twin.__class__ = PinnedWeight
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in PRODUCTS and len(args) > PRODUCTS[name][1]:
                states, place = args[PRODUCTS[name][0]], PRODUCTS[name][1]
                if isinstance(args[place], cls) and states.numel() > MAX_TOKENS_IN_PLACE * states.shape[-1]:
                    args = (*args[:place], args[place].clone(), *args[place + 1 :])
            result = func(*args, **kwargs or {})
            if name == "__set__" and isinstance(args[0], cls) and not is_pinned(args[0]):  # as in a cast or a move
                args[0].__class__ = nn.Parameter
                if args[0].is_cuda:
                    pin(args[0], args[0].device)
            return result


def is_pinned(tensor: Tensor) -> bool:
    return host_view(tensor) is not None


def on_host(value: Any) -> Any:
    """For saving, whose conversions would otherwise fill the GPU."""
    if not isinstance(value, Tensor) or (view := host_view(value)) is None:
        return value
    synchronize(value.device)
    return view


def pin(weight: Any, gpu: torch.device) -> None:
    """In place, so that a tied weight stays one object, and a quantized one keeps its state."""
    weight.data = mapped_copy(weight.data, gpu)
    if type(weight) is nn.Parameter:
        weight.__class__ = PinnedWeight


def as_the_model_sees(device_map: Any, offload_pinned: Any) -> Any:
    """The map once its weights are pinned, or the same one if none will be."""
    if offload_pinned not in (True, False, None):
        raise ValueError(f"`offload_pinned` must be True or False, but is {offload_pinned!r}.")
    gpu = _gpu_of(device_map) if offload_pinned else None
    if gpu is None:
        return device_map
    return {name: gpu if _is_cpu(place) else place for name, place in device_map.items()}


def pin_offloaded(model: nn.Module, device_map: Any) -> Any:
    """After loading. Returns the map to dispatch the model by, which is `device_map` if hooks have to do."""
    if device_map is None or (gpu := _gpu_of(device_map)) is None:
        logger.warning("`offload_pinned` is ignored: the device map has no CUDA GPU.")
        return device_map
    from ...integrations.accelerate import expand_device_map

    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    places, device = expand_device_map(device_map, list(tensors)), torch.empty(0, device=gpu).device
    in_ram = {id(each): each for name, each in tensors.items() if _is_cpu(places[name]) and each.is_cpu}.values()
    # Norms, biases and buffers are small, and are read more often than once.
    large = [each for each in in_ram if isinstance(each, nn.Parameter) and each.ndim > 1 and each.numel()]
    try:
        require_ram(bytes_in_files(large))  # the others make room for their copies as they go
        for weight in logging.tqdm(large, desc="Pinning weights"):
            pin(weight, device)
    except (RuntimeError, OSError) as error:
        for weight in filter(is_pinned, tensors.values()):
            weight.data = on_host(weight).clone()
        if any(type(weight) is not nn.Parameter for weight in large):
            raise RuntimeError(
                f"RAM could not be locked, and hooks cannot offload quantized weights: {error}"
            ) from error
        reason = str(error).strip().partition("\n")[0]
        logger.warning(f"`offload_pinned` is ignored, and hooks copy the weights: RAM could not be locked ({reason}).")
        return device_map
    for name, tensor in tensors.items():
        if tensor.is_cpu and places[name] != "disk":  # also what the checkpoint lacked, as no dispatch may follow
            tensor.data = tensor.data.to(device if _is_cpu(places[name]) else places[name])
    for name, tensor in tensors.items():
        if _is_cpu(places[name]):
            move_quantization_state(tensor, device, model.get_submodule(name.rpartition(".")[0]))
    return as_the_model_sees(device_map, True)


def move_quantization_state(weight: Any, device: torch.device, *owners: nn.Module) -> None:
    """bitsandbytes keeps its scales beside the weight."""
    if getattr(weight, "quant_state", None) is not None:
        weight.quant_state.to(device)
    if getattr(weight, "SCB", None) is not None:
        weight.SCB, weight.CB = weight.SCB.to(device), weight.data
    for state in (getattr(owner, "state", None) for owner in owners if weight.dtype is torch.int8):
        if state is not None and getattr(state, "SCB", None) is not None:  # a layer takes them at its first call
            state.SCB, state.CB = state.SCB.to(device), weight.data


def _is_cpu(place: Any) -> bool:
    return str(place).startswith("cpu")


def _gpu_of(device_map: Any) -> Any:
    """The first CUDA GPU of the map, which is where hooks would compute too."""
    places = device_map.values() if isinstance(device_map, dict) and torch.cuda.is_available() else ()
    return next((place for place in places if isinstance(place, int) or str(place).startswith("cuda")), None)
