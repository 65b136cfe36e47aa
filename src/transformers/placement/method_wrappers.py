"""
Wraps the public methods that compute, on the class of a model that has been placed.

A wrapper on the model itself would be pickled with it, and keep it from being freed. A class none of whose models
was ever given a map stays as it was written.
"""

import functools
import inspect
import textwrap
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
# It calls `get_image_features` and its kin.
ENCODING_STEP = "_prepare_multimodal_encoder_kwargs_for_generation"
# Their results go on to the model, so to return them to the inputs' device would be a wasted copy.
LOOP_STEPS = COMPUTING_IF_CUSTOM | {ENCODING_STEP}
SOURCE_NAME = "<method of a placed model>"
# Python has no `yield from` for an asynchronous generator.
ASYNC_DELEGATION = """
_items = {call}
_step = _items.asend(None)
while True:
    try:
        _item = await _step
    except StopAsyncIteration:
        return
    try:
        _step = _items.asend((yield _item))
    except BaseException as _error:
        _step = _items.athrow(_error)
"""


def wrap_computing_methods(model_class: type, handler_for: Callable[[type, str], Handler | None]) -> None:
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
            computes = name == ENCODING_STEP or not (name.startswith("_") or name in skipped)
            if inspect.isfunction(method) and computes:
                if not _is_wrapper(method) and (handler := handler_for(owner, name)) is not None:
                    setattr(owner, name, _wrapped(method, handler))


def as_written(method: Method) -> Method:
    return inspect.unwrap(method, stop=lambda each: not inspect.isfunction(each) or not _is_wrapper(each))


def _is_wrapper(method: Method) -> bool:
    """By its code, since a decorator on top of it copies its attributes."""
    return method.__code__.co_filename == SOURCE_NAME


def _same_kind_as(method: Method) -> tuple[str, str]:
    """The keyword and the body of a wrapper. Servers ask `inspect` whether to iterate over a method, or await it."""
    if inspect.isasyncgenfunction(method):
        return "async def", ASYNC_DELEGATION
    if inspect.iscoroutinefunction(method):
        return "async def", "return await {call}"
    if inspect.isgeneratorfunction(method):
        return "def", "return (yield from {call})"
    return "def", "return {call}"


def _wrapped(method: Method, handler: Handler) -> Method:
    """
    A function with the very parameters of `method`. `functools.wraps` alone would hide their names from
    `inspect.getfullargspec` and from `__code__`, where libraries look for the inputs that a model takes.
    """
    parameters = inspect.signature(method, follow_wrapped=False).parameters.values()
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
    arguments = [f"{each}={each}" if each.kind is each.KEYWORD_ONLY else str(each) for each in bare]
    keyword, body = _same_kind_as(method)
    body = body.format(call=f"_handler(_method, {', '.join(arguments)})")
    source = (
        "def bind(_handler, _method):\n"
        f"    {keyword} wrapper{inspect.Signature(bare)}:\n"
        f"{textwrap.indent(body, ' ' * 8)}\n"
        "    return wrapper\n"
    )
    namespace: dict[str, Any] = {}
    # TorchScript compiles the source of `method` in the globals of the wrapper.
    exec(compile(source, SOURCE_NAME, "exec"), method.__globals__, namespace)
    wrapper = namespace["bind"](handler, method)
    wrapper.__defaults__ = method.__defaults__
    wrapper.__kwdefaults__ = method.__kwdefaults__
    return functools.update_wrapper(wrapper, method)
