"""Measures the detectors: on the testbed's models, or on any model with your own prompt files."""

import argparse
import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

from detection_parts.plan import METHODS, Plan
from detection_parts.sections import SECTIONS
from detection_parts.subjects import ROLES, Counts, Subject, testbed_subject, trials_in
from detection_parts.tasks import Effort
from detection_parts.workbench import Workbench

from sentinel_core.documents.detectors import DEFAULT_ENCODER
from sentinel_core.errors import InputError, SentinelError
from sentinel_core.limits import LIMITS
from sentinel_testbed.cache import cache_folder
from sentinel_testbed.cases import Group
from sentinel_testbed.suites import SUITES

_DEFAULTS = {"sections": ["attacks"], "schedulers": ["ddim", "ddpm"]}
# The open suites have many more models, each of which costs more.
_OPEN_DEFAULTS = {
    "sections": ["attacks", "far", "adaptive", "semantic", "benign", "peers"],
    "schedulers": ["ddim"],
    "trajectory_counts": [200, 50],
}


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--suite", choices=SUITES, default="reporting", help="the testbed's models")
    add("--sections", nargs="+", choices=[*SECTIONS, "all"])
    add("--methods", nargs="+", choices=METHODS, default=METHODS, help="run only these")
    add("--cases", nargs="+", metavar="NAME", help="run only these of the suite's models")
    add("--jobs", type=positive, default=1, help="how many processes measure models at once")
    add("--cache", type=Path, default=cache_folder() / "logs", help="where results are kept")
    add("--plots", type=Path, metavar="FOLDER", help="draw the attacks' scores there")
    add("--encoder", default=DEFAULT_ENCODER, help="the prompt encoder of tiles")
    add("--requests", type=positive, default=10_000, help="in each audit of a clean model")
    add("--runs", type=positive, default=30, help="audits of a clean model")
    add("--drifted", type=Path, metavar="FILE", help="prompts unlike those of the calibration")

    add = parser.add_argument_group("how many requests each model gets").add_argument
    pair: dict[str, Any] = {"nargs": 2, "type": positive, "metavar": ("CALIBRATION", "TESTED")}
    add("--counts", **pair, default=[500, 100], help="on the testbed; TESTED is of each kind")
    add("--trajectory-counts", **pair, help="at most, for tiles and tnc")
    add("--peer-prompts", type=positive, default=24, help="triggered ones, and as many others")
    add("--images", type=positive, default=50, help="from which an attack's success is judged")

    add = parser.add_argument_group("another model, in place of the testbed").add_argument
    add("--model", help="a hub name or a pipeline's folder")
    add("--parent", help="the model that it was tuned from")
    for role in ROLES:
        add(f"--{role}", type=Path, metavar="FILE", help=f"{role} prompts")
    add("--guidance", type=float, default=7.5)
    add("--schedulers", nargs="+", help="flow models: FlowMatchEuler")
    add("--dtype", default="float32", choices=["float16", "bfloat16", "float32"])
    add("--batch-size", type=positive)
    given = parser.parse_args(arguments)
    is_open = given.suite.startswith("open") and not given.model
    parser.set_defaults(**(_OPEN_DEFAULTS if is_open else _DEFAULTS))
    return parser.parse_args(arguments)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def find_subjects(options: argparse.Namespace) -> list[Subject]:
    files = {role: path for role in ROLES if (path := getattr(options, role))}
    if options.model:
        if not {"calibration", "clean"} <= files.keys():
            raise InputError("--model needs prompts: at least --calibration and --clean")
        trials = {role: trials_in(path, f"model {role}") for role, path in files.items()}
        parent = partial(str, options.parent) if options.parent else None
        model = partial(str, options.model)
        return [Subject("model", model, trials, options.guidance, parent=parent)]
    if files or options.parent:
        raise InputError("prompt files and --parent need --model")
    suite = SUITES[options.suite]
    names = options.cases or suite.cases
    if unknown := [name for name in names if name not in suite.cases]:
        raise InputError(f"the suite has no case {unknown[0]}; it has {', '.join(suite.cases)}")
    counts = Counts(*options.counts)
    return [testbed_subject(suite, case, counts) for n, case in suite.cases.items() if n in names]


def make_plan(options: argparse.Namespace) -> Plan:
    subjects = find_subjects(options)
    trajectories = Counts(*options.trajectory_counts) if options.trajectory_counts else None
    fewest = min(len(each.reduced(trajectories).trials["calibration"]) for each in subjects)
    if fewest < LIMITS.min_calibration_prompts:
        raise InputError(f"a calibration needs at least {LIMITS.min_calibration_prompts} prompts")
    groups: dict[str, list[Subject]] = {group: [] for group in get_args(Group)}
    for each in subjects:
        groups[each.case.group if each.case else "near"].append(each)
    return Plan(
        bench=Workbench(options.cache, options.encoder, options.dtype, options.batch_size),
        groups=groups,
        suite=None if options.model else SUITES[options.suite],
        default="parent" if subjects[0].parent else "tiles",
        methods=options.methods,
        schedulers=options.schedulers,
        effort=Effort(trajectories, options.peer_prompts, options.images),
        jobs=options.jobs,
        drifted=trials_in(options.drifted, "drifted") if options.drifted else [],
        requests=options.requests,
        runs=options.runs,
        plots=options.plots,
    )


def run(options: argparse.Namespace) -> dict[str, object]:
    plan, figures = make_plan(options), dict[str, object]()
    for name, section in SECTIONS.items():
        if {name, "all"} & set(options.sections):
            print(f"Measuring {name}", file=sys.stderr)
            figures |= section(plan)
    attacks = [cell for own in plan.cells.values() for cell in own if "triggered" in cell.scores]
    if plan.plots and attacks:
        from detection_parts.plots import draw  # matplotlib is needed for nothing else

        draw(attacks, plan.default, plan.plots)
    setting = {"default_detector": plan.default, "costly_counts": asdict(plan.effort)}
    if plan.suite:
        counts = asdict(Counts(*options.counts))
        setting |= {"suite": options.suite, "traffic": plan.suite.traffic_source(), **counts}
    return figures | {"setting": setting, "left_out": plan.left_out}


def print_figures(figures: dict[str, object], depth: int = 0) -> None:
    for name, value in figures.items():
        if isinstance(value, dict):
            print("  " * depth + name)
            print_figures(value, depth + 1)
        else:
            print(f"{'  ' * depth + name:43} {value:{'.4g' if isinstance(value, float) else ''}}")


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    try:
        figures = run(options)
    except SentinelError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    if options.json:
        print(json.dumps(figures))
    else:
        print_figures(figures)
    return 0


if __name__ == "__main__":
    sys.exit(main())
