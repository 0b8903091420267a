"""How far honest hardware may be from the enclave's result.

That depends on the model and the step far more than a fixed tolerance could allow for. So it is
measured: the enclave runs again with each layer's output disturbed by one rounding error.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from torch import Tensor

from sentinel_core.logs.profile import Dtype


def spacing(precision: Dtype) -> float:
    """The relative distance between neighbouring numbers of this precision."""
    return torch.finfo(getattr(torch, precision)).eps


def coarsest(precisions: Iterable[Dtype]) -> Dtype:
    """The precision that rounds most."""
    return max(precisions, key=spacing)


def precision_of_weights(network: torch.nn.Module) -> Dtype:
    """The precision in which a network is served."""
    return cast(Dtype, str(next(network.parameters()).dtype).removeprefix("torch."))


def precision_of_values(values: Tensor) -> Dtype:
    """The coarsest precision that holds all of them. Under autocast it is not their dtype."""
    for precision in ("bfloat16", "float16"):
        if torch.equal(values.to(getattr(torch, precision)).to(values.dtype), values):
            return precision
    return "float32"


@contextmanager
def disturbed(
    networks: Iterable[torch.nn.Module], relative_error: float, generator: torch.Generator
) -> Iterator[None]:
    """A context in which each layer's output gets a random error of this size."""

    def disturb(layer: object, inputs: object, output: object) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return None
        error = torch.randn(output.shape, generator=generator) * relative_error
        return torch.addcmul(output.float(), output.float(), error).to(output.dtype)

    with ExitStack() as hooks:
        for network in networks:
            for layer in network.modules():
                if not any(layer.children()):
                    hooks.enter_context(layer.register_forward_hook(disturb))
        yield
