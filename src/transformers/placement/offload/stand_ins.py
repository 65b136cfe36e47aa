"""
What a module holds in place of an offloaded weight: a `meta` parameter that fetches its values when they are used.

Arithmetic with a plain `meta` tensor seldom raises, and gives garbage. So the decision is made here, at the use.
"""

import copy
import sys
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..destinations import destinations_of
from ..nested_tensors import tensors_in
from . import stores


# A stand-in answers these itself.
METADATA = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size data_ptr untyped_storage storage get_device
    __len__ __hash__ __repr__ __format__ __dir__ requires_grad_ register_hook share_memory_
    _has_compatible_shallow_copy_type result_type
    """.split()
)
VALUE_ATTRIBUTES = frozenset(["T", "mT", "H", "mH", "real"])
# Code that looks after a model (casts it, copies it, lists its state) expects these to stay on `meta`.
HOUSEKEEPING = frozenset("detach clone to type float double half bfloat16 empty_like zeros_like".split())
_MODULE_CALL = nn.Module._call_impl.__code__
_USERS = (f"{__package__}.edits", "transformers.placement.methods", "transformers.placement.resumable")
_USING_FUNCTIONS = ("_call_forward", "call_event")
# They look after a model, also when one of its own methods calls them.
_CARETAKERS = ("save_pretrained", "set_device_map", "_apply")
_GO_BETWEENS = ("torch.", "copy.", f"{__package__}.")


class Source:
    """Where the values of one weight are. Without a `hook` there are none."""

    # The parameter that it was or will be in memory, which ties and optimizers refer to.
    original: nn.Parameter | None = None

    def __init__(self, path: str, hook: Any = None, name: str = "") -> None:
        self.path, self.hook, self.name = path, hook, name

    def on_host(self) -> Tensor:
        if self.hook is None:
            raise RuntimeError(
                f"`{self.path}` is on the meta device and has no values: it was neither loaded nor offloaded. It was "
                "probably created from an offloaded weight. Create it on a real device, or before offloading."
            )
        return self.hook.weights_map[self.name]


class StandIn(nn.Parameter):
    source: Source

    def __new__(cls, data: Any = None, requires_grad: bool = True) -> Any:
        """For code that rebuilds a parameter by its type."""
        return nn.Parameter(data, requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        is_real = is_in_use()
        twin = memo[id(self)] = nn.Parameter(self.data.clone(), self.requires_grad)
        if not is_real:
            stand_in_for(twin, copy.deepcopy(self.source, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its hook is pickled with the module, and takes it on again at the next call."""
        return nn.Parameter, (torch.empty(self.shape, dtype=self.dtype, device="meta"), self.requires_grad)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs, first = getattr(func, "__name__", ""), kwargs or {}, args[0] if args else None
        with torch._C.DisableTorchFunctionSubclass():
            if name in ("__get__", "__set__"):
                return _attribute(func, name, *args)
            if (
                name in METADATA
                or name.startswith("is_")
                or (name in HOUSEKEEPING and _stays_meta(name, args, kwargs))
            ):
                return func(*args, **kwargs)
            if name == "embedding" and isinstance(args[1], StandIn) and kwargs.get("max_norm") is None:
                return _rows(args[1], first)
            return _call_with_values(func, name.partition(".")[0], args, kwargs)


def _call_with_values(func: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Loads each stand-in among the operands, and stores those that the call writes to."""
    values: dict[int, Tensor] = {}

    def load(weight: StandIn) -> Tensor:
        if id(weight) not in values:
            values[id(weight)] = loaded(weight)
        return values[id(weight)]

    loaded_args, loaded_kwargs = tree_map_only(StandIn, load, (args, kwargs))
    result = func(*loaded_args, **loaded_kwargs)
    for weight in destinations_of(func, name, args, kwargs):
        if isinstance(weight, StandIn):
            store(weight, values[id(weight)])
            if result is values[id(weight)]:
                result = weight
    return args[0] if name.startswith("_foreach_") and result is loaded_args[0] else result


def reads_a_stand_in(func: Any, name: str, args: tuple) -> bool:
    """Whether a torch call uses the values of an offloaded weight, and does not just ask about it."""
    if name in METADATA or name.startswith("is_") or not any(isinstance(each, StandIn) for each in tensors_in(args)):
        return False
    return name != "__get__" or getattr(func.__self__, "__name__", "") in VALUE_ATTRIBUTES


def stand_in_for(weight: Tensor, source: Source) -> None:
    """In place, so that a tied weight stays one object."""
    weight.__class__, weight.source = StandIn, source  # type: ignore[attr-defined]


def loaded(weight: StandIn) -> nn.Parameter:
    values = weight.source.on_host()
    return nn.Parameter(values.to(weight.source.hook.device, weight.dtype), requires_grad=False)


def restored(weight: StandIn, device: torch.device) -> nn.Parameter:
    """The weight itself, and one object for all modules that share it."""
    source, values = weight.source, weight.source.on_host().to(device, weight.dtype)
    if source.original is None:
        source.original = nn.Parameter(values, requires_grad=False)
    source.original.data, source.original.requires_grad = values, weight.requires_grad
    return source.original


def store(weight: StandIn, values: Tensor) -> None:
    weight.source.hook.store(weight.source.name, values)
    _drop_old_values(weight.source)


def _drop_old_values(source: Source) -> None:
    if source.original is not None:
        source.original.data = source.on_host()


def is_in_use() -> bool:
    """
    Whether the calling code takes a weight to be where it computes: a model's method, a callback, an edit, or PEFT.

    PEFT creates an adapter on its base weight's device, and has no seam at which to bring that weight back.
    """
    caller = None
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if function == "_save_to_state_dict" or (module == "transformers.modeling_utils" and function in _CARETAKERS):
            return False
        if frame.f_code is _MODULE_CALL or module in _USERS or function in _USING_FUNCTIONS:
            return caller != "accelerate"
        if caller is None and function != "__torch_function__" and not f"{module}.".startswith(_GO_BETWEENS):
            if (caller := module.partition(".")[0]) == "peft":
                return True
    return False


def _attribute(access: Any, name: str, weight: StandIn, *value: Any) -> Any:
    field = getattr(access.__self__, "__name__", "")
    if not isinstance(weight, StandIn):
        return access(weight, *tree_map_only(StandIn, loaded, value))
    has_values = weight.source.hook is not None
    if name == "__set__":
        if field == "data" and has_values and not value[0].is_meta:
            store(weight, value[0])
            value = (value[0].to("meta"),)
        elif field == "data" and has_values and value[0].dtype != weight.dtype:
            stores.cast(weight.source.hook.weights_map, weight.source.name, value[0].dtype)
            _drop_old_values(weight.source)
        return access(weight, *value)
    if field == "data":
        alias = nn.Parameter(access(weight), requires_grad=False)
        stand_in_for(alias, weight.source)
        return alias
    if field == "device" and has_values and is_in_use():
        return weight.source.hook.device
    return access(loaded(weight) if field in VALUE_ATTRIBUTES else weight)


def _stays_meta(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    if not isinstance(args[0], StandIn):
        return name == "to" and not is_in_use()
    if name == "to":
        device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **{k: v for k, v in kwargs.items() if k != "copy"})
        if device is not None:
            return device.type == "meta"
        if dtype in (None, args[0].dtype) and not kwargs.get("copy"):
            return True  # the result is the stand-in itself
    return not is_in_use()


def _rows(table: StandIn, ids: Tensor) -> Tensor:
    values, device = table.source.on_host(), table.source.hook.device
    if device.type == "cpu":
        return nn.functional.embedding(ids.cpu(), values).to(table.dtype)
    wanted, places = ids.cpu().unique(return_inverse=True)
    rows = nn.functional.embedding(wanted, values).to(device, table.dtype)
    return rows.view(*ids.shape, -1) if ids.numel() == 1 else rows[places.to(device)]
