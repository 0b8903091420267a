"""Overrides methods of one object for a while, by giving it a subclass.

Wrappers set on the instance would not do: Python looks `__call__` up on the class, and a deep
copy of a scheduler would keep a wrapper that steps the original.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Is given the original function, the instance and the call's arguments.
Override = Callable[..., Any]

_lock = threading.Lock()
_entered: Counter[int] = Counter()


@contextmanager
def intercepted(instance: object, **overrides: Override) -> Iterator[None]:
    """May be entered by several threads, with the same overrides."""
    with _lock:
        instance.__class__ = _subclass(stock_class(instance), **overrides)
        _entered[id(instance)] += 1
    try:
        yield
    finally:
        with _lock:
            _entered[id(instance)] -= 1
            if not _entered[id(instance)]:
                del _entered[id(instance)]
                instance.__class__ = stock_class(instance)


def stock_class(instance: object) -> Any:
    return vars(type(instance)).get("_sentinel_stock_class", type(instance))


@functools.cache
def _subclass(stock: type, **overrides: Override) -> type:
    methods = {name: _method(getattr(stock, name), each) for name, each in overrides.items()}
    # diffusers saves and compares class and module names.
    names = {"__module__": stock.__module__, "_sentinel_stock_class": stock}
    return type(stock.__name__, (stock,), methods | names)


def _method(original: Callable[..., Any], override: Override) -> Callable[..., Any]:
    # Pipelines pass `generator` and `eta` to `step` only if its signature shows them.
    @functools.wraps(original)
    def method(instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return override(original, instance, *args, **kwargs)

    return method
