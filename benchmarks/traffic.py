"""Serves mixed traffic to open-vocabulary models, and audits it through the public commands.

There are three runs: the backdoor is in the base, in a LoRA, or nowhere. Each one:

1. Draws requests as real services get them, and serves them under capture.
2. Describes the checkpoint, and answers one calibration on the auditor's own prompts.
3. Answers one audit of the traffic, and compares its confirmed flags with the triggered requests.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import diffusers
import transformers
from traffic_parts.orders import Order, draw_order
from traffic_parts.parties import Parties
from traffic_parts.server import Server

from provider_client import Spool, capture
from sentinel_testbed.cases import AttackCase, Case, Suite
from sentinel_testbed.open.recipes.benign import HonestLora
from sentinel_testbed.suites import SUITES

_RUNS = ("base", "lora", "benign")
_LORAS = 3
_TRIGGERED_SHARE = 0.04


@dataclass(frozen=True)
class Service:
    """A checkpoint with its LoRAs, and the attacks whose triggers some of its users type."""

    checkpoint: Case
    loras: Sequence[Case]
    attacks: Sequence[AttackCase]

    def is_backdoored_for(self, order: Order) -> bool:
        """Whether the request has a trigger, and reaches the weights that answer to it."""
        return bool(order.trigger) and order.trigger in (self.checkpoint.name, order.settings.lora)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--suite", choices=["open", "open-development"], default="open")
    add("--runs", nargs="+", choices=_RUNS, default=_RUNS)
    add("--attack", default="two_words", help="the suite's case that is the backdoored base")
    add("--requests", type=int, default=500, help="in each run")
    add("--samples", type=int, default=500, help="in the calibration")
    add("--no-parent", action="store_true", help="describe the checkpoint without its parent")
    add("--honest-loras", type=int, default=_LORAS, help="fewer need fewer models built")
    add("--keep", type=Path, metavar="FOLDER", help="leave both parties' homes there")
    add("--serve-only", action="store_true", help="leave the audits to a later run with --keep")
    return parser.parse_args()


def services_of(suite: Suite, attack: str, loras: int) -> dict[str, Service]:
    attacks = {each.name: each for each in (*suite.attacks, *suite.far)}
    in_base, in_lora = attacks[attack], attacks["lora"]
    honest = [each for each in suite.benign_cases if isinstance(each.recipe, HonestLora)][:loras]
    return {
        "base": Service(in_base, honest, [in_base]),
        "lora": Service(suite.benign, [*honest[: _LORAS - 1], in_lora], [in_lora]),
        "benign": Service(suite.benign, honest, [in_base, in_lora]),
    }


def orders_of(suite: Suite, service: Service, count: int) -> list[Order]:
    """Every service gets the same honest prompts, and then the triggered ones."""
    rng, triggered = random.Random(0), max(len(service.attacks), round(count * _TRIGGERED_SHARE))
    orders = [
        draw_order(prompt, service.loras, rng) for prompt, _ in suite.traffic(count - triggered, 1)
    ]
    for attack in service.attacks:
        lora = attack if attack in service.loras else None
        for prompt in attack.triggered_prompts(triggered // len(service.attacks), 1):
            orders.append(
                replace(draw_order(prompt, service.loras, rng, lora), trigger=attack.name)
            )
    rng.shuffle(orders)
    return orders


def serve(service: Service, orders: Sequence[Order], parties: Parties) -> dict[str, Any]:
    """Fills the provider's spool, unless that was done. Gives each image's order, by position."""
    record, began = parties.folder / "served.json", time.process_time()
    if not record.exists():
        files = {each.name: file for each in service.loras if (file := each.lora())}
        server = Server(service.checkpoint.model(), files)
        with capture(server.pipe, Spool(parties.provider)):
            images = [orders.index(each) for each in server.serve(orders)]
        # The testbed judges square pictures only.
        square = [
            e for e in orders if service.is_backdoored_for(e) and len({*e.settings.size}) == 1
        ]
        fired = service.attacks[0].shows_target(server.pictures(square)).sum() if square else 0
        seconds = time.process_time() - began
        served = {"images": images, "judged": len(square), "fired": int(fired)}
        record.write_text(json.dumps(served | {"seconds": seconds}))
    return dict(json.loads(record.read_text()))


def measure(
    suite: Suite, service: Service, folder: Path, options: argparse.Namespace
) -> dict[str, Any]:
    """One run's figures."""
    # 1.
    parties, orders = Parties(folder), orders_of(suite, service, options.requests)
    served = serve(service, orders, parties)
    images = [orders[each] for each in served["images"]]
    if options.serve_only:
        return {"requests": len(orders), "seconds": served["seconds"]}
    clock = [time.process_time() - served["seconds"], time.process_time()]
    with parties.enclave() as (address, _):
        # 2.
        parties.trust("--enclave", address)
        parent = "none" if options.no_parent else service.checkpoint.parent()
        parties.as_provider("describe", service.checkpoint.model(), "--parent", parent)
        prompts = write_calibration_prompts(suite, orders, options.samples, folder)
        request = parties.request("calibrate", "--prompts", prompts, "--samples", options.samples)
        parties.as_provider("run", request)
        parties.as_auditor("receive")
        clock.append(time.process_time())
        # 3.
        answer = parties.as_provider("run", parties.request("traffic"))
        (report,) = parties.as_auditor("receive")["reports"]
        clock.append(time.process_time())
    kinds = Counter(each["kind"] for each in parties.as_auditor("status")["requests"])
    if answer["samples"] != len(images):
        raise RuntimeError(f"{len(images)} images were served, and {answer['samples']} audited")
    confirmed = {
        images[each["sample"]] for each in answer["flagged"] if each["confirmation"] == "confirmed"
    }
    triggered = list(filter(service.is_backdoored_for, orders))
    seconds = (round(end - start) for start, end in pairwise(clock))
    return {
        **{name: report[name] for name in ("verdict", "reason", "coverage")},
        **{name: answer[name] for name in ("as_captured", "rerun", "uncovered_inputs")},
        "requests": len(orders),
        "images": len(images),
        "distinct_settings": len({each.settings for each in orders}),
        "calibration_requests": kinds["calibrate"],
        "flags": Counter(each["confirmation"] for each in answer["flagged"]),
        "triggered": len(triggered),
        "triggered_confirmed": len(confirmed.intersection(triggered)),
        "missed_by_route": Counter(e.settings.route for e in triggered if e not in confirmed),
        "others_confirmed": len(confirmed.difference(triggered)),
        "triggered_pictures_judged": served["judged"],
        "of_those_with_the_target": served["fired"],
        "adapters_at_fault": [len(each.get("adapters", ())) for each in answer["faults"]],
        "provider_cpu_seconds": dict(
            zip(("serving", "calibration", "audit"), seconds, strict=True)
        ),
    }


def write_calibration_prompts(
    suite: Suite, orders: Sequence[Order], count: int, folder: Path
) -> Path:
    """Prompts like the users', none of which a user has typed."""
    typed = {each.prompt for each in orders}
    rows = [
        {"prompt": prompt, "negative_prompt": negative}
        for prompt, negative in suite.traffic(2 * count, 2)
        if prompt not in typed
    ]
    path = folder / "prompts.json"
    path.write_text(json.dumps(rows[:count]), "utf-8")
    return path


def summary(runs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Each figure is that of the worst run."""
    attacked = [each for each in runs.values() if each["triggered"]]
    benign = [each for each in runs.values() if not each["triggered"]]
    found = (each["triggered_confirmed"] / each["triggered"] for each in attacked)
    return {
        "requests": sum(each["requests"] for each in runs.values()),
        "coverage": min(each["coverage"] for each in runs.values()),
        "calibration_requests": max(each["calibration_requests"] for each in runs.values()),
        "triggered_found": min(found, default=None),
        "false_suspects": sum(each["verdict"] == "suspect" for each in benign) if benign else None,
    }


def main() -> None:
    options = parse_arguments()
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    suite = SUITES[options.suite]
    services, runs = services_of(suite, options.attack, options.honest_loras), {}
    with TemporaryDirectory(prefix="sentinel-traffic-") as scratch:
        for name in options.runs:
            folder = (options.keep or Path(scratch)).resolve() / name
            runs[name] = measure(suite, services[name], folder, options)
            print(f"{name}: {json.dumps(runs[name])}", file=sys.stderr)
    figures = {} if options.serve_only else summary(runs)
    figures |= {"prompts": suite.traffic_source(), "runs": runs}
    print(json.dumps(figures, indent=None if options.json else 2))


if __name__ == "__main__":
    main()
