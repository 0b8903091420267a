"""What capture does to generation on a device: to the images, the waits and the time."""

import statistics
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from gpu_parts.models import Served
from provider_client import Spool, capture
from sentinel_core.documents.identity import Identity
from sentinel_core.logs.log import Extent

_PROMPT = "a red boot on navy"


def measure(served: Served, rounds: int = 5) -> dict[str, Any]:
    """One image a call, which is when capture's share of the time is largest."""
    pipe = served.pipe

    def draw(**options: Any) -> Any:
        generator = torch.Generator(pipe.device).manual_seed(0)
        options |= served.sampling
        return pipe(_PROMPT, generator=generator, output_type="np", **options).images

    with TemporaryDirectory() as home:
        Identity.create(Path(home), "provider")
        spool = Spool(Path(home))
        samples: list[torch.Tensor] = []
        hook = pipe.unet.register_forward_pre_hook(lambda _, args: samples.append(args[0][0].cpu()))
        plain = draw()
        hook.remove()
        waits = _waits(pipe, draw)
        with capture(pipe, spool):
            captured = draw()
            captured_waits = _waits(pipe, draw)
        with spool.open(next(iter(spool.traffic()))) as entry:
            logged = entry.log(Extent(entry.label.profile.calls, True)).sample
        assert logged is not None
        seen = torch.stack(samples[: len(logged)]).float().numpy()

        times = []
        for _ in range(rounds):
            alone = served.seconds(draw)
            with capture(pipe, spool):
                # A server opens the block once, and the last log is written while it draws on.
                draw()
                times.append((alone, served.seconds(draw)))
    return {
        "identical_images": np.array_equal(plain, captured),
        "exact_log": np.array_equal(logged.astype(np.float32), seen),
        "stock_waits_in_loop": waits[0],
        "added_waits_in_loop": captured_waits[0] - waits[0],
        "added_waits_per_call": captured_waits[1] - waits[1],
        "seconds_per_image": statistics.median(alone for alone, _ in times),
        "overheads": sorted(round(logging / alone - 1, 4) for alone, logging in times),
    }


def _waits(pipe: Any, draw: Callable[..., object]) -> tuple[int, int]:
    """How often this thread waits for the GPU: after the first step to the last, and in all."""
    if pipe.device.type != "cuda":
        return 0, 0
    thread, count, at_steps = threading.get_ident(), 0, []

    def note(message: Warning | str, *_: object, **__: object) -> None:
        nonlocal count
        count += threading.get_ident() == thread and "called a synchronizing" in str(message)

    def step_end(*_: object) -> dict[str, Any]:
        at_steps.append(count)
        return {}

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            draw(callback_on_step_end=step_end)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return at_steps[-1] - at_steps[0], count
