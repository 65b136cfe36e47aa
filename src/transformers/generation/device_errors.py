"""Says where a device error came from, for code that the device rule cannot reach, such as a remote model's."""

import functools
import re
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ..placement.blocks import entry_for
from ..placement.hooks import own_tensors


DEVICE_ERROR = re.compile(r"same device|expected device|meta tensor|device type|should be the same", re.IGNORECASE)
NOTE = "Device error in"


def explains_device_errors(generate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(generate)
    def explained(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return generate(self, *args, **kwargs)
        except (RuntimeError, TypeError) as error:
            is_explained = any(note.startswith(NOTE) for note in getattr(error, "__notes__", ()))
            if DEVICE_ERROR.search(str(error)) and not is_explained:
                error.add_note(_note(error, {"model": self, "assistant model": kwargs.get("assistant_model")}))
            raise

    return explained


def _note(error: BaseException, models: dict[str, Any]) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    paths = {
        module: (role, model, path)
        for role, model in reversed(models.items())
        if isinstance(model, torch.nn.Module)
        for path, module in model.named_modules()
    }
    # The innermost one. `generate` itself is a method of the model, so there always is one.
    frame = next(
        f for f in reversed(frames) if isinstance(m := f.f_locals.get("self"), torch.nn.Module) and m in paths
    )
    module = frame.f_locals["self"]
    role, model, path = paths[module]

    device_map = getattr(model, "hf_device_map", None) or {}
    if (entry := entry_for(path, device_map)) is not None:
        place = f"Its device map entry is {entry!r}: {device_map[entry]!r}."
    else:
        place = "The device map has entries only for its parts." if device_map else f"The {role} has no device map."
    attributes = [value for value in vars(module).values() if isinstance(value, torch.Tensor)]
    variables = {name: value for name, value in frame.f_locals.items() if isinstance(value, torch.Tensor)}
    own = sorted({str(tensor.device) for tensor in [*own_tensors(module), *attributes]})
    found = [f"`{name}` is on {tensor.device}" for name, tensor in variables.items()]
    found += [f"its own tensors are on {' and '.join(own)}"] * bool(own)
    where = f"`{path}` of the {role}" if path else f"the {role}"
    return f"{NOTE} {where} ({type(module).__name__}.{frame.f_code.co_name}). {place} {'; '.join(found)}".rstrip()
