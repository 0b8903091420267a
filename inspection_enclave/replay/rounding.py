"""How far honest hardware may be from the enclave's result.

That depends on the model and the step far more than a fixed tolerance could allow for. So it is
measured: the enclave runs again with each layer's output disturbed by one rounding error.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


def precision_of(predictions: Tensor) -> float:
    """The spacing of the numbers that a log was computed with.

    A float32 log may come from autocast, which shows in its values, or from a GPU's TF32, which
    is as coarse as float16.
    """
    coarse = torch.equal(predictions.to(torch.bfloat16).to(predictions.dtype), predictions)
    return torch.finfo(torch.bfloat16 if coarse else torch.float16).eps


@contextmanager
def disturbed(
    networks: Iterable[torch.nn.Module], precision: float, generator: torch.Generator
) -> Iterator[None]:
    def disturb(layer: object, inputs: object, output: object) -> Tensor | None:
        if not (isinstance(output, Tensor) and output.is_floating_point()):
            return None
        # Rounding to the nearest number errs by about a third of the spacing.
        error = torch.randn(output.shape, generator=generator) * (precision / 3)
        return torch.addcmul(output.float(), output.float(), error).to(output.dtype)

    with ExitStack() as hooks:
        for network in networks:
            for layer in network.modules():
                if not any(layer.children()):
                    hooks.enter_context(layer.register_forward_hook(disturb))
        yield
