"""For a model whose own `generate()` calls its parts directly, and so cannot keep the loop on the caller's device."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from ..placement import safety_net
from ..placement.methods import input_devices, with_loop_results_on
from ..placement.nested_tensors import moved


if TYPE_CHECKING:
    from ..modeling_utils import PreTrainedModel


def runs_on_model_device(generate: Callable[..., Any]) -> Callable[..., Any]:
    """The inputs go to the model's device, and the sequences and scores come back to that of the first input."""

    @functools.wraps(generate)
    def moving(model: "PreTrainedModel", *args: Any, **kwargs: Any) -> Any:
        home = next(iter(input_devices(args, kwargs)), model.device)
        args = tuple(moved(value, model.device) for value in args)
        kwargs = {name: moved(value, model.device) for name, value in kwargs.items()}
        with safety_net.covering(model):
            output = generate(model, *args, **kwargs)
        if isinstance(output, torch.Tensor):
            return output.to(home)
        return with_loop_results_on(home, output) if isinstance(output, Mapping) else output

    return moving
