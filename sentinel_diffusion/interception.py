"""Overrides methods for a while: those of one object, by giving it a subclass, or of classes.

Wrappers set on the instance would not do: Python looks `__call__` up on the class, and a deep
copy of a scheduler would keep a wrapper that steps the original.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import isfunction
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


class ClassOverrides:
    """Overrides on the classes themselves, which reach instances that nobody has handed over.

    They stay until the last block of `active` ends.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._blocks = 0
        # What each class had under that name; None if it was inherited.
        self._replaced: dict[tuple[type, str], object] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._lock:
            self._blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                while self._replaced and not self._blocks:
                    (kind, name), own = self._replaced.popitem()
                    if own is None:
                        delattr(kind, name)
                    else:
                        setattr(kind, name, own)

    def cover(self, kind: type, **overrides: Override) -> None:
        with self._lock:
            for name, override in overrides.items():
                if (kind, name) not in self._replaced:
                    self._replace(kind, name, _method(getattr(kind, name), override))

    def cover_family(self, base: type, **overrides: Override) -> None:
        """Covers each subclass's own methods, also in those that are imported later."""

        def cover_own(kind: type) -> None:
            own = vars(kind)
            self.cover(kind, **{k: v for k, v in overrides.items() if isfunction(own.get(k))})

        def init_subclass(kind: Any, /, **options: Any) -> None:
            super(base, kind).__init_subclass__(**options)  # type: ignore[arg-type]
            cover_own(kind)

        with self._lock:
            if (base, "__init_subclass__") not in self._replaced:
                self._replace(base, "__init_subclass__", classmethod(init_subclass))
                family = [base]
                for kind in family:
                    family += kind.__subclasses__()
                    cover_own(kind)

    def _replace(self, kind: type, name: str, method: object) -> None:
        if self._blocks:
            self._replaced[kind, name] = vars(kind).get(name)
            setattr(kind, name, method)


def stock_class(instance: object) -> Any:
    return vars(type(instance)).get("_sentinel_stock_class", type(instance))


@functools.cache
def _subclass(stock: type, **overrides: Override) -> type:
    methods = {name: _method(getattr(stock, name), each) for name, each in overrides.items()}
    # diffusers saves and compares class and module names.
    names = {"__module__": stock.__module__, "_sentinel_stock_class": stock}
    return type(stock.__name__, (stock,), methods | names)


# The same function each time, or torch would compile a denoiser again for each block.
@functools.cache
def _method(original: Callable[..., Any], override: Override) -> Callable[..., Any]:
    # Pipelines pass `generator` and `eta` to `step` only if its signature shows them.
    @functools.wraps(original)
    def method(instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return override(original, instance, *args, **kwargs)

    return method
