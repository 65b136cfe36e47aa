"""
Tells upstream's own functions from a user's patches and overrides, which a fast path must not skip.

By identity, as a mock or `functools.wraps` copies every name of the function that it replaces.
"""

import inspect
from typing import Any


_functions: list[Any] = []
_methods: dict[type, dict[str, Any]] = {}


def note_originals(*definitions: Any) -> None:
    """For the module that defines these classes and functions to call, before anyone can patch them."""
    for definition in definitions:
        if isinstance(definition, type):
            members = inspect.getmembers(definition, inspect.isfunction)
            _methods[definition] = dict(members)
            _functions.extend(_methods[definition].values())
        else:
            _functions.append(definition)


def is_original(function: Any) -> bool:
    function = function.__func__ if inspect.ismethod(function) else function
    return any(function is original for original in _functions)


def has_original_methods(noted_class: type) -> bool:
    """Whether a noted class has all the methods that it began with. Any other class is not upstream's to judge."""
    methods = _methods.get(noted_class, {})
    return all(getattr(noted_class, name) is method for name, method in methods.items())


def is_from_library(method: Any) -> bool:
    """Whether transformers or PEFT wrote `method`. A wrapper keeps the globals of its own module."""
    return getattr(method, "__globals__", {}).get("__name__", "").startswith(("transformers.", "peft."))
