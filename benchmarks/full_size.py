"""Takes Stable Diffusion 1.5's architecture, at 512x512, through each stage of the product.

The weights are random, so this proves plumbing and cost, and says nothing about detection.
It needs Linux, HAProxy, 16 GiB of memory and 2 GiB of disk.
"""

import argparse
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import diffusers
import transformers
from full_size_parts.model import build
from full_size_parts.stages import Figures, Stages
from throughput_parts.audits import peak_in
from traffic_parts.parties import Parties

from provider_client.repair.tuning import TUNING

_STAGES = ("capture", "describe", "parent_probe", "replay", "repair_step")
_REQUESTS, _SERVED_PASSES = 1000, 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--vocabulary", type=Path, help="CLIP's bpe_simple_vocab_16e6.txt.gz")
    add("--lora", type=Path, help="a LoRA for Stable Diffusion 1.5; by default a random one")
    add("--dtype", default="float32", help="as served; most CPUs are very slow in float16")
    add("--small", action="store_true", help="a narrow model at 64x64, to try the benchmark")
    return parser.parse_args()


def measured(stage: Callable[[], Figures]) -> Figures:
    """Its figures, with its time and peak memory. Loading the model is part of each stage."""
    began, used = time.perf_counter(), time.process_time()
    figures = stage()
    return figures | {
        "seconds": time.perf_counter() - began,
        "cpu_seconds": time.process_time() - used,
        "peak_mib": peak_in(Path("/proc/self/status").read_text()),
    }


def apart(stage: Callable[[], Figures]) -> Figures:
    """In a process of its own, so that no stage inherits another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measured, stage).result()


def built(model: Path, lora: Path, options: argparse.Namespace) -> Figures:
    parameters = build(model, lora, options.vocabulary, small=options.small)
    size = sum(each.stat().st_size for each in model.rglob("*.safetensors"))
    return {"parameters": parameters, "mib_on_disk": size / 2**20}


def whole_costs(stages: dict[str, Figures]) -> Figures:
    """By arithmetic, for this machine: 1,000 requests at 30 guided steps, and a repair's step."""
    serving = _REQUESTS * _SERVED_PASSES * stages["capture"]["seconds_per_pass"]
    probing = _REQUESTS * stages["parent_probe"]["seconds_per_prompt"]
    row = stages["repair_step"]["seconds_per_row"]
    return {
        "serving_hours": serving / 3600,
        "audit_hours": probing / 3600,
        "audit_share_of_serving": probing / serving,
        "repair_step_seconds": row * TUNING.default.batch_size,
    }


def main() -> None:
    options = parse_arguments()
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
    with TemporaryDirectory(prefix="sentinel-full-size-") as scratch:
        model, lora = Path(scratch, "model"), Path(scratch, "lora.safetensors")
        stages = Stages(Parties(Path(scratch)), model, options.lora or lora, options.dtype)
        figures = {"build": apart(partial(built, model, lora, options))}
        for name in _STAGES:
            figures[name] = apart(getattr(stages, name))
            print(f"{name}: {json.dumps(figures[name])}", file=sys.stderr, flush=True)
    print(json.dumps(figures | whole_costs(figures), indent=None if options.json else 2))


if __name__ == "__main__":
    main()
