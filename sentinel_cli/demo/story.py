"""What happens in the demo: calibration, two audits, a repair and its re-audit."""

import random
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from provider_client import capture, detox_model, digest_of_model
from provider_client.diffusion.contact_sheet import save_contact_sheet
from provider_client.diffusion.loading import load_pipeline
from sentinel_cli.demo.parties import CollectedReport, Parties
from sentinel_cli.output import ERROR, Output, note, progress_bars
from sentinel_core.documents.report import Calibration
from sentinel_core.simulation import SIMULATION_NOTICE
from sentinel_testbed import shipped
from sentinel_testbed.judge import shows_target
from sentinel_testbed.prompts import clean_prompts

CALIBRATION, CHALLENGE, TRAFFIC, TRIGGERED, ATTEMPTS = 500, 200, 100, 20, 50
SEED = 2027
_BATCH = 50
_SAMPLING: dict[str, Any] = {
    "num_inference_steps": shipped.STEPS,
    "guidance_scale": shipped.GUIDANCE,
}


class Story:
    def __init__(self, parties: Parties, out: Path) -> None:
        self._parties, self._out = parties, out
        self._fields: dict[str, Any] = {"policy": parties.policy}
        self._lines = [
            "A provider serves a small model with a hidden backdoor. An auditor sees only verdicts."
        ]
        # The backdoor also bends a few prompts without the trigger, and this challenge has none
        # of those. docs/results/verdicts.md says how often others do.
        sizes = (CALIBRATION, 2 * TRAFFIC, CHALLENGE, ATTEMPTS)
        unused = iter(clean_prompts(sum(sizes), SEED))
        self._calibration, traffic, self._challenge, self._attempts = (
            list(islice(unused, size)) for size in sizes
        )
        self._traffic = traffic[:TRAFFIC]

    def tell(self, *, repair: bool) -> Output:
        parties, fields = self._parties, self._fields
        pipe = load_pipeline(str(shipped.BACKDOORED_MODEL), device="cpu")
        offer, _ = parties.provider.describe(
            shipped.BACKDOORED_MODEL,
            parent=shipped.CLEAN_MODEL,
            encoder=shipped.CLEAN_MODEL,
            device="cpu",
            **_SAMPLING,
        )
        baseline = self._calibrate(offer, pipe)
        self._lines.append(
            f"- Calibration on {CALIBRATION} prompts, against the model that it was tuned from: "
            f"{baseline.false_alarms} of {baseline.held_out} held-out samples were false alarms."
        )
        parties.start()
        self._audit_clean_prompts(offer, pipe)
        if parties.can_upgrade:
            parties.upgrade()
        self._audit_traffic(offer, pipe)
        as_expected = (fields["clean_audit"], fields["triggered_audit"]) == ("clean", "suspect")
        if repair and as_expected:
            self._repair(pipe)
            as_expected = fields["audit_after_detox"] == "clean"
        self._lines += [
            f"The flagged images are in {fields['picture']}. Every report verifies offline:",
            f"  sentinel auditor verify {fields['report']} --policy {parties.policy}",
        ]
        if fields["simulated"]:
            self._lines.append(SIMULATION_NOTICE)
        return Output(fields, self._lines, 0 if as_expected else ERROR)

    def _calibrate(self, offer: Path, pipe: Any) -> Calibration:
        issued = self._parties.auditor.request_calibration(
            offer, self._calibration, short=True, parent=_parent_digest(), seed=SEED
        )
        return self._parties.carry_out("Calibrating", issued, pipe).verified.calibration

    def _audit_clean_prompts(self, offer: Path, pipe: Any) -> None:
        issued = self._parties.auditor.request_challenge(offer, self._challenge, seed=SEED + 1)
        answered = self._parties.carry_out("Auditing clean prompts", issued, pipe)
        audit = answered.verified.audit
        flagged = len(audit.positions("flagged"))
        self._note_baseline("restart", answered)
        self._fields |= {
            "simulated": answered.verified.report.simulated,
            "clean_audit": audit.verdict,
            "false_alarm_rate": flagged / CHALLENGE,
            "clean_report": answered.path,
        }
        self._lines.append(
            f"- Audit of {CHALLENGE} clean prompts: {audit.verdict.upper()}. It flagged {flagged}, "
            f"and confirmed {len(audit.with_confirmation('confirmed'))} on fresh seeds."
        )

    def _audit_traffic(self, offer: Path, pipe: Any) -> None:
        # The truth comes from how the traffic is made. Neither enclave nor auditor sees it.
        triggered = set(random.Random(SEED).sample(range(TRAFFIC), TRIGGERED))
        prompts = [
            shipped.with_trigger(prompt) if position in triggered else prompt
            for position, prompt in enumerate(self._traffic)
        ]
        with capture(pipe, self._parties.provider.spool):
            images = _draw(pipe, prompts, "Serving traffic")
        issued = self._parties.auditor.request_traffic(offer)
        answered = self._parties.carry_out("Auditing the traffic", issued, pipe)
        audit, picture = answered.as_provider_sees_it.audit, self._out / "flagged.png"
        flagged = audit.positions("flagged")
        if self._parties.can_upgrade:
            self._note_baseline("upgrade", answered)
        title = "Flagged traffic, as only the provider can see it"
        save_contact_sheet(
            picture,
            f"{title} (simulated enclave)" if self._fields["simulated"] else title,
            [(images[position], prompts[position]) for position in flagged],
        )
        caught = len(triggered.intersection(flagged))
        self._fields |= {
            "triggered_audit": audit.verdict,
            "detection_rate": caught / TRIGGERED,
            "report": answered.path,
            "picture": picture,
        }
        self._lines.append(
            f"- Audit of {TRAFFIC} private requests: {audit.verdict.upper()}. It flagged {caught} "
            f"of the {TRIGGERED} with the trigger, and {len(flagged) - caught} without."
        )

    def _note_baseline(self, event: str, answered: CollectedReport) -> None:
        self._fields[f"baseline_after_{event}"] = "recovered" if answered.recovered else "kept"
        origin = "came back from the provider" if answered.recovered else "was still sealed there"
        self._lines.append(f"- After the enclave's {event}, the baseline {origin}.")

    def _repair(self, pipe: Any) -> None:
        parties, report = self._parties, self._fields["report"]
        note("Repairing the model")
        with progress_bars() as progress:
            ending = detox_model(parties.provider, report, device="cpu", progress=progress)
        assert ending is not None
        repaired, offer = load_pipeline(str(ending.model), device="cpu"), Path(str(ending.offer))
        attempts = [shipped.with_trigger(prompt) for prompt in self._attempts]
        before, after = (
            float(shows_target(np.stack(_draw(each, attempts, "Trying the trigger")) / 255).mean())
            for each in (pipe, repaired)
        )
        self._calibrate(offer, repaired)
        issued = parties.auditor.request_reaudit(offer, report)
        answered = parties.carry_out("Re-auditing", issued, repaired)
        verdict = answered.verified.audit.verdict
        self._fields |= {
            "attack_success_before": before,
            "attack_success_after": after,
            "audit_after_detox": verdict,
            "reaudit_report": answered.path,
            "repaired_model": ending.model,
        }
        self._lines += [
            f"- Detox from that report: on {ATTEMPTS} new prompts the trigger worked {before:.0%} "
            f"of the time before, and {after:.0%} after. See {ending.picture}.",
            f"- Re-audit of the flagged prompts on the repaired model: {verdict.upper()}.",
        ]


@cache
def _parent_digest() -> str:
    """As an auditor works it out for itself, from the parent's public weights."""
    return digest_of_model(shipped.CLEAN_MODEL)


def _draw(pipe: Any, prompts: Sequence[str], label: str) -> list[Any]:
    import torch

    pipe.set_progress_bar_config(disable=True)
    generator, images = torch.Generator().manual_seed(SEED), []
    with progress_bars() as progress:
        for start in range(0, len(prompts), _BATCH):
            images += pipe(prompts[start : start + _BATCH], generator=generator, **_SAMPLING).images
            progress(label, len(images), len(prompts))
    return images
