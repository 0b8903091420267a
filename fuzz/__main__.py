"""Fuzzes each target in a process of its own. Any exception but a SentinelError is a finding."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter, deque
from pathlib import Path

from fuzz.mutation import mutate
from fuzz.targets import MODULES, prepare

PROJECT = ["auditor_client", "enclave", "inspection_enclave", "provider_client"]
PROJECT += ["sentinel_cli", "sentinel_core", "sentinel_diffusion", "sentinel_host"]
_MAX_BYTES = 16_384
_FOUND = 3


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"Default: all of {', '.join(MODULES)}.")
    parser.add_argument("--inputs", type=int, default=100_000, help="For each target.")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--patience", type=int, default=20, help="Seconds for one input.")
    parser.add_argument("--findings", type=Path, default=Path("fuzz-findings"))
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - MODULES.keys():
        parser.error(f"there is no target {', '.join(unknown)}")
    if options.scratch:
        fuzz(options.targets[0], options)
    options.findings.mkdir(exist_ok=True)
    sys.exit(max([launch(name, options) for name in options.targets or MODULES]))


def launch(name, options):
    given = [
        f"--{each}={getattr(options, each)}" for each in ("inputs", "seed", "patience", "findings")
    ]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "fuzz", name, *given, f"--scratch={scratch}"]
        ended = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
    if ended.returncode not in (0, _FOUND):
        print(f"{name} failed:\n{ended.stderr[-2000:]}", flush=True)
    return bool(ended.returncode)


def fuzz(name, options):
    import atheris

    with atheris.instrument_imports(include=PROJECT):
        from sentinel_core.errors import SentinelError

        target = prepare(name, options.scratch)
    corpus = options.scratch / "corpus"
    corpus.mkdir()
    for number, seed in enumerate(target.seeds):
        (corpus / str(number)).write_bytes(seed)
    counts, places, accepted = Counter(), set(), deque(maxlen=500)

    def run(data):
        try:
            target.parse(data)
            counts["accepted"] += 1
            accepted.append(data)
        except SentinelError:
            counts["refused"] += 1
        except KeyboardInterrupt:
            raise
        # A panic in a library that is written in Rust is no Exception.
        except BaseException as error:
            counts["crashed"] += 1
            frames = traceback.walk_tb(error.__traceback__)
            own = [(f.f_code, at) for f, at in frames if _package(f) in PROJECT]
            place = (type(error), *own[-1:])
            # Going on, so that one finding does not hide the next.
            if place not in places:
                places.add(place)
                path = options.findings / f"{name}-{len(places)}"
                path.write_bytes(data)
                print(f"{path}:", *traceback.format_exception(error, limit=-3), flush=True)
        if counts.total() == options.inputs:
            seconds = time.process_time()
            print(f"{name}: {options.inputs} inputs in {seconds:.0f} s; {dict(counts)}", flush=True)
            # libFuzzer never returns to Python.
            os._exit(_FOUND if places else 0)

    def mutator(data, most, seed):
        rng = random.Random(seed)
        # Libraries do the first checks, unseen by coverage, so most of the corpus fails them.
        data = rng.choice([data, rng.choice(target.seeds), rng.choice(accepted or target.seeds)])
        if rng.random() < 0.3:
            return atheris.Mutate(data, most)
        return mutate(data, target.syntax, rng)[:most]

    flags = [
        f"-seed={options.seed}",
        f"-max_len={_MAX_BYTES}",
        f"-timeout={options.patience}",
        "-verbosity=0",
    ]
    flags += ["-rss_limit_mb=4096", f"-artifact_prefix={options.findings}/{name}-"]
    atheris.Setup(["fuzz", *flags, str(corpus)], run, custom_mutator=mutator)
    atheris.Fuzz()


def _package(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


main()
