"""How the enclave runs a network's heavy operations. Each model's own code stays as it is.

- float16 is computed in float32, one operation at a time, and rounded back. Most CPUs lack float16
  instructions, and torch's stand-in for them is up to 300 times slower. A GPU sums in float32 too.
- A token is looked up by a product with the whole table. A row is about a page of memory, and an
  SGX host can see which pages an enclave touches, so a plain lookup would spell the prompt out.
- Before each of them, the work ends if its client has left or is past the time limit.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from enclave.admission import require_turn

_PRODUCTS = {
    functional.conv2d,
    functional.conv_transpose2d,
    functional.linear,
    functional.scaled_dot_product_attention,
    torch.baddbmm,
    torch.bmm,
    torch.matmul,
    Tensor.matmul,
}
# Bounds the float32 copy of a table.
_ROWS_AT_ONCE = 4096


class EnclaveArithmetic(TorchFunctionMode):
    """A context in which this thread computes as the module's docstring says."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding:
            return _rows_without_lookup(*args[:2])
        if func in _PRODUCTS:
            require_turn()
            if any(map(_is_float16, [*args, *kwargs.values()])):
                named = {name: _widened(each) for name, each in kwargs.items()}
                return func(*map(_widened, args), **named).half()
        return func(*args, **kwargs)


def _rows_without_lookup(ids: Tensor, table: Tensor) -> Tensor:
    """`table[ids]`, by the same reads of memory whatever the ids are."""
    if ((ids < 0) | (ids >= len(table))).any():
        raise IndexError("a token is not in the model's table")
    exact = torch.promote_types(table.dtype, torch.float32)
    rows = torch.zeros(*ids.shape, table.shape[1], dtype=exact)
    for start in range(0, len(table), _ROWS_AT_ONCE):
        part = table[start : start + _ROWS_AT_ONCE].to(exact)
        one_hot = ids[..., None] == torch.arange(start, start + len(part))
        rows += one_hot.to(exact) @ part
    return rows.to(table.dtype)


def _is_float16(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float16


def _widened(value: Any) -> Any:
    return value.float() if _is_float16(value) else value
