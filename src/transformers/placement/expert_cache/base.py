"""What the caches of all kinds of experts have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...utils import logging
from ..hooks import EXPERT_CACHE
from ..refusals import No
from ..scopes import without_alignment
from .turns import Turns


logger = logging.get_logger(__name__)

# A module's computation, which takes the module, or a view of it, as its first argument
Forward = Callable[..., Any]


class LayerCache(ABC):
    """
    A module has it as an attribute. It holds no module and no weight, so a copy of the model can have a copy of it,
    which starts empty.
    """

    def __init__(self, turns: Turns) -> None:
        self.turns = turns

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """What `release` would free."""

    @abstractmethod
    def release(self) -> None:
        """Frees the GPU's memory. The next pass takes it again."""

    @abstractmethod
    def prepare(self, module: nn.Module) -> None:
        """Before a pass, in a turn. Forgets what may be stale."""

    @abstractmethod
    def why_the_host_waits(self, module: nn.Module) -> No | None:
        """None if a pass never does, so that a graph can hold it."""

    @abstractmethod
    def _run(self, forward: Forward, module: nn.Module, args: tuple) -> Any: ...

    def serves(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Any other call reads the weights themselves."""
        if kwargs or not args or not isinstance(args[0], Tensor):
            return False
        if args[0].device != self.turns.gpu or args[0].numel() == 0:
            return False
        # A slot may hold another expert by the time of the backward pass.
        if torch.is_grad_enabled() and _needs_gradients([*args, *module.parameters()]):
            return False
        if "parametrizations" in module._modules:
            logger.warning_once(
                "Experts with an adapter on their own weights are not cached, as it computes all of them anew in "
                "each pass. Merge it into them."
            )
            return False
        # Someone else's graph would be played with no turn, and no check that the weights are unchanged.
        return self.turns.is_in_replayed_step or not torch.cuda.is_current_stream_capturing()

    def call(self, forward: Forward, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """`forward(module, *args, **kwargs)`, through the cache where that serves."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.call)(forward, module, *args, **kwargs)
        if not self.serves(module, args, kwargs):
            return forward(module, *args, **kwargs)
        with self.turns.take(), without_alignment(), torch.no_grad():
            if not self.turns.is_in_replayed_step:  # which has prepared all layers
                self.prepare(module)
            return self._run(forward, module, args)


def cache_of(module: nn.Module) -> LayerCache | None:
    return vars(module).get(EXPERT_CACHE)


def view_with(module: nn.Module, tensors: dict[str, Tensor]) -> Any:
    """A shallow copy that has no cache, and has `tensors` in the place of those of the same names."""
    view: Any = object.__new__(type(module))
    vars(view).update(vars(module))
    vars(view).pop(EXPERT_CACHE, None)
    vars(view).update({table: dict(vars(module)[table]) for table in ("_parameters", "_buffers", "_modules")})
    for path, tensor in tensors.items():
        child, _, name = path.rpartition(".")
        if not child:
            (view._parameters if name in view._parameters else view._buffers)[name] = tensor
        else:
            inner = view._modules[child] = view_with(view._modules[child], {name: tensor})
            for hooked in ("forward", "_old_forward"):  # which are tied to the original
                vars(inner).pop(hooked, None)
    return view


def _needs_gradients(values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)
