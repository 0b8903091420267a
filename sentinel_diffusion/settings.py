"""Settings in a form that compares equal whenever they mean the same."""

import inspect
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from sentinel_diffusion.interception import stock_class

signature_of = cache(inspect.signature)


def plain(value: Any) -> Any:
    """JSON's types, with 3.0 as 3."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    return value if value is None or isinstance(value, int | str) else str(value)


def call_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A profile's arguments as a pipeline takes them. SDXL's sizes must be tuples."""
    pairs = ("_size", "crops_coords_top_left")
    return {
        name: tuple(value) if isinstance(value, list) and name.endswith(pairs) else value
        for name, value in arguments.items()
    }


def sides(size: int | Sequence[int]) -> tuple[int, ...]:
    """A config's `sample_size` is one side of a square, or the height and the width."""
    return (size, size) if isinstance(size, int) else tuple(size)


def changed_config(component: Any) -> dict[str, Any]:
    """What a diffusers component's config sets apart from the defaults.

    The whole config would also hold paths, versions, leftovers from another scheduler, and
    whatever settings a later release adds.
    """
    parameters = signature_of(stock_class(component).__init__).parameters
    return {
        name: plain(value)
        for name, value in component.config.items()
        if name in parameters and plain(value) != plain(parameters[name].default)
    }


def call_signature(pipe: Any) -> inspect.Signature:
    return signature_of(stock_class(pipe).__call__)
