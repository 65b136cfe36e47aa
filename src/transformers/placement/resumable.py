"""
Runs each step of a generator, a coroutine or an asynchronous generator in a context.

The context is left at every `yield` and `await`, since other code runs on the thread until the next step.
"""

import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any


Finish = Callable[[Any], Any]


def finished(result: Any, context: AbstractContextManager, finish: Finish) -> Any:
    """Applies `finish` to a function's result or, if that is still to be computed, to each value that it gives."""
    if isinstance(result, types.GeneratorType):
        return _each_step(result, context, on_yield=finish, on_return=finish)
    if isinstance(result, types.CoroutineType):
        return _awaited(result, context, finish)
    if isinstance(result, types.AsyncGeneratorType):
        return _AsyncSteps(result, context, finish)
    return finish(result)


def _each_step(steps: Any, context: AbstractContextManager, on_yield: Finish, on_return: Finish) -> Generator:
    step = partial(steps.send, None)
    while True:
        try:
            with context:
                item = step()
        except StopIteration as stop:
            return on_return(stop.value)
        item = on_yield(item)
        try:
            step = partial(steps.send, (yield item))
        except GeneratorExit:
            with context:
                steps.close()
            raise
        except BaseException as error:
            step = partial(steps.throw, error)


@types.coroutine
def _awaitable(steps: Any, context: AbstractContextManager, finish: Finish) -> Generator:
    """What a coroutine yields is meant for the event loop."""
    return (yield from _each_step(steps, context, on_yield=lambda request: request, on_return=finish))


async def _awaited(steps: Any, context: AbstractContextManager, finish: Finish) -> Any:
    return await _awaitable(steps, context, finish)


class _AsyncSteps(AsyncGenerator):
    def __init__(self, generator: AsyncGenerator, context: AbstractContextManager, finish: Finish) -> None:
        self.generator, self.context, self.finish = generator, context, finish

    def asend(self, value: Any) -> Coroutine:
        return _awaited(self.generator.asend(value), self.context, self.finish)

    def athrow(self, *error: Any) -> Coroutine:  # type: ignore[override]
        return _awaited(self.generator.athrow(*error), self.context, self.finish)
