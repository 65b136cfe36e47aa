"""
Tells whether a copy of a weight is still right, without reading the weight.

torch counts neither an edit through `.data` nor a fused optimizer's step. So any use of a watched weight is taken for
an edit, but for a look at its shape and the like. A weight that has a view alive could change with no use at all. Its
copies last for one call of `generate()`, or for one pass outside it.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...utils import logging
from .pages import separate_view


logger = logging.get_logger(__name__)

# The attribute of a weight that holds its `_Watch`
WATCH = "_watch"
# They give no way to the values.
HARMLESS = frozenset(
    """
    shape dtype device layout ndim nbytes itemsize is_cpu is_cuda is_meta is_sparse is_leaf grad requires_grad _base
    _version size dim numel nelement stride element_size is_contiguous is_floating_point is_complex is_inference
    storage_offset __len__ requires_grad_
    """.split()
)
# A tensor holds its storage once, and so does the storage's Python object.
OWN_REFERENCES = 2

_clock = itertools.count()
_call_start: ContextVar[int | None] = ContextVar("call_start", default=None)


class _Changes:
    latest = next(_clock)


@dataclass(frozen=True)
class _Watch:
    """While a weight has this, it has not been used since `start`."""

    start: int
    values: Tensor
    # Which weight it is for, and what torch has noted of it
    signs: Hashable
    has_views: bool
    # Of its storage. torch reports no use when `as_subclass` or `other.data = weight` makes a view.
    references: int

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the weight is not watched."""
        return type(None), ()


class WatchedWeight(nn.Parameter):
    def __new__(cls, data: Any = None, requires_grad: bool = True) -> Any:
        """For code that rebuilds a parameter by its type."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        try:
            with unnoticed():
                return cls._call(func, args, kwargs)
        finally:
            # Afterwards, or another thread could copy the weight between this and the edit.
            if _name_of(func) not in HARMLESS:
                _note_use([*args, *kwargs.values()])

    @classmethod
    def _call(cls, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def unnoticed() -> AbstractContextManager:
    """For code that looks at a weight or its address, writes nothing there, and keeps no view."""
    return torch._C.DisableTorchFunctionSubclass()


def stamp_of(weight: Tensor) -> Hashable:
    """Equal at two times only if the values are. It starts to watch `weight`."""
    if not _can_be_watched(weight):
        return _start_of_call(), _signs_of(weight)
    watch = vars(weight).get(WATCH)
    if watch is None or not _still_holds(watch, weight):
        del watch  # its values are a view too
        return _watch_anew(weight).start
    return watch.start


def values_of(weight: Tensor) -> Tensor:
    """To copy from, after `stamp_of`. To read them is no use of the weight."""
    watch = vars(weight).get(WATCH)
    return weight.detach() if watch is None else watch.values


def stop_watching(weight: Tensor) -> None:
    _end_watch(weight)
    if type(weight) is WatchedWeight:
        make_plain_parameter(weight)


def make_plain_parameter(weight: Tensor) -> None:
    """Changes its class in place, so that its ties and optimizers keep it."""
    weight.__class__ = nn.Parameter


def note_change() -> None:
    """For anything else that makes a copy stale."""
    _Changes.latest = next(_clock)


def moment() -> tuple[int, int]:
    """Equal at two times in one call only if no change was noted between them."""
    return _start_of_call(), _Changes.latest


def as_one_call(generate: Callable[..., Any]) -> Callable[..., Any]:
    """During `generate`, a weight is taken not to change through a view that was made before."""

    @functools.wraps(generate)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = _call_start.set(next(_clock))
        try:
            return generate(*args, **kwargs)
        finally:
            _call_start.reset(token)

    return call


def _start_of_call() -> int:
    start = _call_start.get()
    return next(_clock) if start is None else start


def _can_be_watched(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter or isinstance(weight, WatchedWeight)


def _signs_of(weight: Tensor) -> Hashable:
    with unnoticed():
        return id(weight), None if weight.is_inference() else weight._version


def _references_to(weight: Tensor) -> int:
    with unnoticed():
        return torch._C._storage_Use_Count(weight.untyped_storage()._cdata)


def _still_holds(watch: _Watch, weight: Tensor) -> bool:
    if watch.signs != _signs_of(weight):
        return False
    if watch.has_views:
        return watch.start > _start_of_call()
    return _references_to(weight) <= watch.references


def _watch_anew(weight: Tensor) -> _Watch:
    if type(weight) is nn.Parameter:
        weight.__class__ = WatchedWeight
    vars(weight).pop(WATCH, None)
    has_views = _references_to(weight) > OWN_REFERENCES
    with unnoticed():
        values = separate_view(weight)
    watch = vars(weight)[WATCH] = _Watch(next(_clock), values, _signs_of(weight), has_views, _references_to(weight))
    if has_views and _call_start.get() is None:
        logger.warning_once(
            "The cache of experts is emptied before each pass, as their weights could change unseen through a view "
            "that you hold, such as a `state_dict()`. Delete it, or clone it."
        )
    return watch


def _end_watch(weight: Tensor) -> None:
    if vars(weight).pop(WATCH, None) is not None:
        note_change()


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


def _note_use(arguments: list[Any] | tuple[Any, ...]) -> None:
    for argument in arguments:
        if isinstance(argument, (list, tuple)):
            _note_use(argument)
        elif isinstance(argument, WatchedWeight):
            _end_watch(argument)
