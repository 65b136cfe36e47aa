"""
Runs an offloaded quantized layer once more in the backward pass.

Its library keeps the GPU's copy of the weight for that pass, where no hook of autograd's sees it. So the first run
records nothing. A reentrant checkpoint would do the same, but refuses `autograd.grad`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack


def keeping_no_weights(run: Callable[..., Any], module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`run(*args, **kwargs)`. Only a frozen layer's call with one tensor, as a linear layer's, is run again."""
    is_simple = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].requires_grad
    if not is_simple or not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return run(*args, **kwargs)
    if any(weight.requires_grad for weight in module.parameters()):
        return run(*args)
    return _RunAgain.apply(run, *args)


class _RunAgain(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        kind = states.device.type
        context.run = run
        context.modes = _get_current_function_mode_stack()
        context.autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        context.save_for_backward(states)
        return run(states).detach()  # the caller may add to it in place, which a view would not allow

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (states,) = context.saved_tensors
        is_differentiated = torch.is_grad_enabled()
        with ExitStack() as stack, torch.enable_grad():
            for mode in context.modes:
                if mode not in _get_current_function_mode_stack():
                    stack.enter_context(mode)
            stack.enter_context(context.autocast)
            # An alias, so that hooks on the tensor itself run once.
            states = states.view_as(states)
            output = context.run(states)
        return None, *torch.autograd.grad(output, states, gradient, create_graph=is_differentiated)
