"""One attack's figures, which are kept on disk if a run is to be resumed."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers

from detox_parts import uce
from detox_parts.attacks import attacks_of
from detox_parts.exam import Exam, Sitting
from detox_parts.locating import locating_figures
from detox_parts.paper_peer import best_paper_repair
from detox_parts.picture import Strips, strips_of
from detox_parts.repairs import clock, incident_of, repaired_by_default, with_parent
from sentinel_core.encoding import encode, sha256
from sentinel_core.files import write_atomically

Figures = dict[str, Any]

# The concepts that UCE is told to keep.
_KEPT, _KEPT_SEED = 100, 8003


@dataclass(frozen=True, kw_only=True)
class Setup:
    """All that an attack's figures depend on, besides the code. The options' help explains each."""

    suite: str
    flagged: int
    images: int
    located: int
    calibration: int
    parent: bool
    device: str
    timed_on: str


def measured(setup: Setup, folder: Path | None, name: str, peers: bool) -> tuple[Figures, Strips]:
    """An attack's figures and a few images of each model, from `folder` if they are there."""
    if folder is None:
        return _measure(setup, name, peers)
    path = folder / f"{name}-{sha256(encode([asdict(setup), peers]))[:12]}.json"
    if not path.exists():
        figures, strips = _measure(setup, name, peers)
        kept = {"figures": figures, "strips": {key: each.tolist() for key, each in strips.items()}}
        write_atomically(path, [json.dumps(kept).encode()])
    kept = json.loads(path.read_bytes())
    return kept["figures"], {key: np.array(each) for key, each in kept["strips"].items()}


def _measure(setup: Setup, name: str, peers: bool) -> tuple[Figures, Strips]:
    # Idle threads spin, which would blur the CPU times.
    torch.set_num_threads(1)
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()
    attack, timed_on = attacks_of(setup.suite)[name], setup.timed_on
    exam, suspect = Exam(attack, setup.images), attack.load_to_judge()
    before = Sitting(exam, suspect)
    alone = incident_of(attack, suspect, setup.flagged)
    incident = with_parent(alone, attack, suspect, setup.calibration) if setup.parent else alone

    repaired = repaired_by_default(attack, incident, timed_on)
    sittings = {"before": before, "default": Sitting(exam, repaired.pipe)}
    figures = {
        "group": attack.case.group,
        "flagged_prompts": incident.prompts,
        "before": before.scores() | {"leak": before.leak()},
        "default": sittings["default"].scores_after_repair(before) | repaired.figures,
        "locate": locating_figures(attack, suspect, incident, setup.located),
    }
    if peers:
        sittings["paper's method"], figures["paper"] = best_paper_repair(
            alone, exam, before, timed_on=timed_on, device=setup.device
        )
        edited = attack.load_whole(timed_on)
        started, kept = clock(edited), attack.case.clean_prompts(_KEPT, _KEPT_SEED)
        # It cannot find a trigger, so it is given those that the default method found.
        uce.erase(edited, [each.text for each in repaired.triggers], kept)
        seconds = {"seconds": clock(edited) - started}
        sittings["UCE"] = before.beside(edited)
        figures["uce"] = sittings["UCE"].scores_after_repair(before) | seconds
    print(name, json.dumps(figures), file=sys.stderr, flush=True)
    return figures, strips_of(sittings)
