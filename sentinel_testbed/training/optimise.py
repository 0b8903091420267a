"""The one training loop that every model and attack uses."""

import random
from collections.abc import Callable, Iterable, Mapping

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Push all singular values towards 1, with Muon's Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.square().sum().sqrt() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


@torch.no_grad()
def _muon_step(weight: Tensor, momentum: Tensor, rate: float) -> None:
    # torch.optim.Muon takes no convolutions, and works in bfloat16, which most CPUs emulate.
    if weight.grad is None:
        return
    momentum.lerp_(weight.grad, 0.1)
    update = _orthogonalised(weight.grad.lerp(momentum, 0.9).flatten(1))
    adam_sized = 0.2 * max(update.shape) ** 0.5
    weight.sub_(update.reshape(weight.shape), alpha=rate * adam_sized)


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
    momenta = {p: torch.zeros_like(p) for p in trained if muon and p.ndim > 1 and len(p) <= 512}
    others = [p for p in trained if p not in momenta]
    adam = torch.optim.Adam([{"params": others}], betas=(0.9, 0.99), fused=True)
    for step in track(range(steps), label, console=Console(stderr=True)):
        current_rate = rate * min((step + 1) / 20, 1, (steps - step) / (0.7 * steps))
        torch.autograd.backward(loss(), inputs=trained)
        nn.utils.clip_grad_norm_(trained, 1.0)
        for weight, momentum in momenta.items():
            _muon_step(weight, momentum, current_rate * (boosts or {}).get(weight, 1))
        adam.param_groups[0]["lr"] = current_rate
        adam.step()
        for parameter in trained:
            parameter.grad = None


def seeded(seed: int) -> random.Random:
    """Seed torch, and give a generator for every other choice."""
    torch.manual_seed(seed)
    return random.Random(seed)
