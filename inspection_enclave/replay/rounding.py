"""How far honest hardware may be from the enclave's result.

That depends on the model and the step far more than a fixed tolerance could allow for. So it is
measured: the enclave runs again with each layer's output disturbed by one rounding error.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

# What a GPU makes of float32 in a network's layers, though not in a sampler.
TF32 = 2.0**-10
# Machines disagree about the last bits of a float32 schedule, which a sampler then magnifies.
_FLOAT32 = 2.0**-15


def precision_of(predictions: Tensor) -> float:
    """The spacing of the numbers that a log was computed with.

    Its values show that better than its dtype: under autocast, a float32 log has half precision.
    """
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(predictions.to(dtype).to(predictions.dtype), predictions):
            return torch.finfo(dtype).eps
    return _FLOAT32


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
