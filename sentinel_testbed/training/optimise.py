"""The one training loop that every model and attack uses."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Push all singular values towards 1, with Muon's Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    matrices = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


class _Muon:
    """Muon for weights of one shape, which are stacked so that they share each operation."""

    # torch.optim.Muon takes no convolutions, and works in bfloat16, which most CPUs emulate.
    def __init__(self, weights: list[Tensor], boost: float):
        self._weights = weights
        self._momenta = torch.zeros_like(torch.stack(weights))
        self._boost = boost

    @torch.no_grad()
    def step(self, rate: float) -> None:
        gradients = torch.stack(
            [torch.zeros_like(each) if each.grad is None else each.grad for each in self._weights]
        )
        self._momenta.lerp_(gradients, 0.1)
        updates = _orthogonalised(gradients.lerp(self._momenta, 0.9).flatten(2))
        adam_sized = 0.2 * max(updates.shape[1:]) ** 0.5
        updates = (updates * (rate * self._boost * adam_sized)).reshape(gradients.shape)
        torch._foreach_sub_(self._weights, list(updates))


def minimise(
    loss: Callable[[], Tensor],
    parameters: Iterable[nn.Parameter],
    *,
    steps: int,
    rate: float,
    label: str,
    boosts: Mapping[nn.Parameter, float] | None = None,
    muon: bool = True,
) -> None:
    """Train matrices with Muon and the rest with Adam, at a rate that ends at zero.

    `boosts` multiplies the rate of chosen matrices. Without `muon`, which costs more than a small
    batch on a large model, Adam trains everything.
    """
    trained = list(parameters)
    alike: dict[tuple[torch.Size, float], list[Tensor]] = defaultdict(list)
    others = []
    for weight in trained:
        if muon and weight.ndim > 1 and len(weight) <= 512:
            alike[weight.shape, (boosts or {}).get(weight, 1)].append(weight)
        else:
            others.append(weight)
    muons = [_Muon(weights, boost) for (_, boost), weights in alike.items()]
    adam = torch.optim.Adam([{"params": others}], betas=(0.9, 0.99), fused=True)
    for step in track(range(steps), label, console=Console(stderr=True)):
        for weight in trained:
            weight.grad = None
        # The loss draws its batches and its noise on the weights' device.
        with trained[0].device:
            error = loss()
        torch.autograd.backward(error, inputs=trained)
        nn.utils.clip_grad_norm_(trained, 1.0)
        current_rate = rate * min((step + 1) / 20, 1, (steps - step) / (0.7 * steps))
        for each in muons:
            each.step(current_rate)
        adam.param_groups[0]["lr"] = current_rate
        adam.step()
    for weight in trained:
        weight.grad = None


def seeded(seed: int) -> random.Random:
    """Seed torch, and give a generator for every other choice."""
    torch.manual_seed(seed)
    return random.Random(seed)
