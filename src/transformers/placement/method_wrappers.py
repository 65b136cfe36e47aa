"""
Wraps the public methods that compute, on the class of a model that has been placed.

A wrapper on the model itself would be pickled with it, and keep it from being freed. A class none of whose models
was ever given a map stays as it was written.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any


Method = Callable[..., Any]
# Gets the method as it was written, and then its arguments, starting with the model.
Handler = Callable[..., Any]

# Their methods load, save, edit or describe a model, or are steps of a loop that keeps the device rule by itself.
BASE_CLASSES = frozenset(["PreTrainedModel", "GenerationMixin"])
COMPUTING_BASE_METHODS = frozenset(["forward", "generate", "compute_transition_scores", "heal_tokens"])
# In custom code this step often embeds the prompt, and merges an image into it.
COMPUTING_IF_CUSTOM = frozenset(["prepare_inputs_for_generation"])
SOURCE_NAME = "<method of a placed model>"


def wrap_computing_methods(model_class: type, handler_for: Callable[[type, str], Handler]) -> None:
    """Each method is wrapped once, in the class that defines it, so that inheritance works as before."""
    base_names = {name for base in model_class.__mro__ if base.__name__ in BASE_CLASSES for name in dir(base)}
    for owner in model_class.__mro__:
        package = owner.__module__.partition(".")[0]
        if package == "torch":
            continue
        skipped = base_names - COMPUTING_BASE_METHODS
        if package != "transformers":
            skipped -= COMPUTING_IF_CUSTOM
        for name, method in list(vars(owner).items()):
            if inspect.isfunction(method) and not name.startswith("_") and name not in skipped:
                if not _is_wrapper(method):
                    setattr(owner, name, _wrapped(method, handler_for(owner, name)))


def _is_wrapper(method: Method) -> bool:
    """By its code, since a decorator on top of it copies its attributes."""
    return method.__code__.co_filename == SOURCE_NAME


def _wrapped(method: Method, handler: Handler) -> Method:
    """
    A function with the very parameters of `method`. `functools.wraps` alone would hide their names from
    `inspect.getfullargspec` and from `__code__`, where libraries look for the inputs that a model takes.
    """
    parameters = inspect.signature(method, follow_wrapped=False).parameters.values()
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
    arguments = [f"{each}={each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in bare]
    source = (
        "def bind(_handler, _method):\n"
        f"    def wrapper{inspect.Signature(bare)}:\n"
        f"        return _handler(_method, {', '.join(arguments)})\n"
        "    return wrapper\n"
    )
    namespace: dict[str, Any] = {}
    # TorchScript compiles the source of `method` in the globals of the wrapper.
    exec(compile(source, SOURCE_NAME, "exec"), method.__globals__, namespace)
    wrapper = namespace["bind"](handler, method)
    wrapper.__defaults__ = method.__defaults__
    wrapper.__kwdefaults__ = method.__kwdefaults__
    return functools.update_wrapper(wrapper, method)
