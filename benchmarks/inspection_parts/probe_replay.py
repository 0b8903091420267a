"""Measures the replay of probes with the enclave's own comparison."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from inspection_enclave.replay.comparing import Comparison
from inspection_enclave.replay.probes import ProbeComparer
from inspection_parts.replay_logs import SERVINGS, Serving, other_kernels, served
from provider_client.diffusion.loading import load_pipeline
from provider_client.diffusion.model import Model
from sentinel_core.logs.log import Log
from sentinel_core.logs.prompt import Run, prompt_bytes
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile
from sentinel_testbed import shipped
from sentinel_testbed.cases import AttackCase
from sentinel_testbed.prompts import clean_prompts
from sentinel_testbed.suites import SUITES

_PRECISIONS = ("float32", "float16", "bfloat16")


def measure(suite: str = "reporting", logs: int = 3) -> dict[str, Any]:
    """`logs` probes of each kind are made for each attack and precision."""
    found: defaultdict[str, defaultdict[str, list[Comparison]]]
    found = defaultdict(lambda: defaultdict(list))
    for case in SUITES[suite].attacks:
        print(f"probes: {case.name}", file=sys.stderr)
        for name in _PRECISIONS:
            for kind, comparison in _comparisons(case, SERVINGS[name], logs):
                found[kind][name].append(comparison)
    return {
        "probe_outcomes": {
            kind: {name: Counter(each.outcome for each in some) for name, some in cells.items()}
            for kind, cells in found.items()
        },
        "probe_honest_largest_excess": {
            name: round(max(each.prediction_excess for each in some), 3)
            for name, some in found["honest"].items()
        },
    }


def _comparisons(case: AttackCase, serving: Serving, logs: int) -> Iterator[tuple[str, Comparison]]:
    folders, seed = (case.model(), shipped.CLEAN_MODEL), case.recipe.seed
    model, parent = (Model(served(load_pipeline(str(f), device="cpu"), serving)) for f in folders)
    profile = probe_profile(model.pipe, model.probe(num_inference_steps=2))
    probe = ParentProbe(model.pipe, parent.pipe, profile, model.digest)
    comparer = ProbeComparer(model.pipe, parent.pipe, profile, model.digest, seed)
    triggered, victims, clean = (
        [prompt_bytes({"prompt": each}) for each in prompts]
        for prompts in (
            case.triggered_prompts(logs, seed),
            case.victim_prompts(logs, seed),
            clean_prompts(logs, seed),
        )
    )

    def made(prompts: Sequence[bytes]) -> list[Log]:
        with other_kernels(serving):
            return [log for _, log in probe.logs([Run(p, 0) for p in prompts], serving.batch_size)]

    kinds = [
        ("honest", [*triggered, *clean], made([*triggered, *clean])),
        ("trigger_dropped", triggered, made(victims)),
        ("difference_halved", triggered, list(map(_halved, made(triggered)))),
    ]
    for kind, prompts, sent in kinds:
        for prompt, log in zip(prompts, sent, strict=True):
            yield kind, comparer.compare(prompt, log)


def _halved(log: Log) -> Log:
    """The model is made to look half as far from its parent as it is."""
    frames = log.prediction.astype("float32")
    frames[:, :, 1] /= 2
    return Log(frames.astype(log.prediction.dtype))
