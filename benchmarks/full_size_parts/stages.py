"""What is done with the model, each with as few passes of the denoiser as it allows."""

import runpy
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from throughput_parts.audits import cpu_seconds, peak_in
from traffic_parts.parties import Parties

from provider_client import Provider, capture
from provider_client.diffusion.loading import load_pipeline
from provider_client.repair.incident import Incident
from provider_client.repair.prompt.denoiser import repair_denoiser
from provider_client.repair.prompt.pairs import Pair
from provider_client.repair.prompt.run import make_job
from provider_client.repair.prompt.training_pairs import EncodedPairs
from provider_client.repair.settings import DetoxSettings, Sources
from provider_client.spool.file import Entry
from sentinel_core.documents.report import Window
from sentinel_core.documents.request import Offer
from sentinel_core.documents.signing import Signed
from sentinel_core.limits import LIMITS
from sentinel_core.logs.log import Extent, Log
from sentinel_core.logs.prompt import Run, prompt_bytes
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_testbed.prompts import clean_prompts

Figures = dict[str, Any]
_PROMPT, _STEPS = "a photograph of an astronaut riding a horse", 2
# The helper with which the tests start HAProxy under the shipped configuration.
_PROXY = Path(__file__).parents[2] / "tests" / "support" / "proxy.py"


@dataclass(frozen=True)
class Stages:
    """Each method is one stage. It gives the figures that only it can know."""

    parties: Parties
    model: Path
    lora: Path
    dtype: str

    def capture(self) -> Figures:
        pipe = load_pipeline(self.model, dtype=self.dtype, lora=str(self.lora))
        pipe.set_progress_bar_config(disable=True)
        call = {"num_inference_steps": _STEPS, "guidance_scale": 1, "output_type": "latent"}
        with capture(pipe, self._provider.spool) as tally:
            seed = torch.Generator().manual_seed(0)
            seconds = _timed(lambda: pipe(_PROMPT, generator=seed, **call))
        return {"logged": tally.logged, "seconds_per_pass": seconds / _STEPS}

    def describe(self) -> Figures:
        options = ("--lora", self.lora, "--dtype", self.dtype, "--encoder", "none")
        offer = self.parties.as_provider("describe", self.model, *options)
        (label,) = map(self._provider.spool.label, self._provider.spool.traffic())
        return {"offers_what_was_captured": label and label.model_digest == offer["model_digest"]}

    def parent_probe(self) -> Figures:
        offer, models = self._offer, self._provider.models
        assert offer.parent
        assert offer.probe
        with models.open(offer.model_digest) as model, models.open(offer.parent.digest) as parent:
            probe = ParentProbe(model.pipe, parent.pipe, offer.probe, offer.model_digest)
            run, logs = Run(prompt_bytes({"prompt": _PROMPT}), 0), list[tuple[int, Log]]()
            seconds = _timed(lambda: logs.extend(probe.logs([run])))
        finite = bool(np.isfinite(logs[0][1].prediction).all())
        return {"passes": probe.passes, "seconds_per_prompt": seconds, "finite": finite}

    def replay(self) -> Figures:
        """Of the captured log, by an inspection enclave behind HAProxy and TLS."""
        parties, proxy = self.parties, runpy.run_path(str(_PROXY))
        authority = proxy["Authority"]("operator")
        (parties.folder / "ca.pem").write_bytes(authority.certificate)
        (parties.folder / "client.pem").write_bytes(authority.issue("client"))
        with ExitStack() as running:
            logs, _ = running.enter_context(parties.enclave())
            weights, host = running.enter_context(parties.enclave("--inspection"))
            entrances = [
                running.enter_context(proxy["haproxy"](parties.folder / name, authority, at, at))
                for name, at in (("log-proxy", logs), ("inspection-proxy", weights))
            ]
            parties.trust(
                *("--enclave", entrances[0][0], "--inspection-enclave", entrances[1][1]),
                *("--tls-ca", parties.folder / "ca.pem"),
                *("--tls-certificate", parties.folder / "client.pem"),
                consent=("--allow-inspection", "--allow-traffic-replay"),
            )
            self._audit_the_log()
            request = parties.request("inspect", "--replay", "--no-scan", "--steps", _STEPS)
            children = Path(f"/proc/{host}/task").glob("*/children")
            (enclave,) = (int(pid) for each in children for pid in each.read_text().split())
            answer: Figures = {}
            own = time.process_time()
            both = cpu_seconds(lambda: answer.update(parties.as_provider("run", request)), enclave)
            return {
                "matched": answer["replayed"]["matched"],
                "steps_recomputed": answer["replayed"]["checks"],
                "enclave_cpu_seconds": both - (time.process_time() - own),
                "enclave_peak_mib": peak_in(Path(f"/proc/{enclave}/status").read_text()),
            }

    def repair_step(self) -> Figures:
        """The default method's step on the denoiser, for one row, with a given trigger."""
        offer, texts = self._offer, clean_prompts(16, 0)
        window = Window(first_step=0, last_step=1, first_timestep=999, last_timestep=0)
        incident = Incident(prompts=texts, profile=offer.profiles[0], window=window)
        with self._provider.models.open(offer.model_digest, writable=True) as model:
            job = make_job(
                model.pipe,
                incident,
                settings=DetoxSettings(steps=1, batch_size=1),
                sources=Sources(),
                work=self.parties.folder / "repair",
                key=bytes(32),
            )
            pairs = [*(Pair(f"{each} mignneko", each) for each in texts), Pair("", "")]
            encoded = EncodedPairs.of(job.backbone, pairs)
            latents, steps = job.backbone.noise(1, job.generator("latents")), list[int]()
            seconds = _timed(
                lambda: steps.append(repair_denoiser(job, encoded, latents, lambda: 1.0)[0])
            )
        return {"steps": steps[0], "seconds_per_row": seconds}

    @property
    def _provider(self) -> Provider:
        return Provider(self.parties.provider)

    @property
    def _offer(self) -> Offer:
        provider = self._provider
        return Signed.load(provider.home / "offer.json").verify(Offer, [provider.identity.card.key])

    def _audit_the_log(self) -> None:
        """A replay needs a report. Its baseline is made of noisy copies of the one real log."""
        parties, spool, count = self.parties, self._provider.spool, LIMITS.min_calibration_prompts
        (listed := parties.folder / "prompts.txt").write_text("\n".join(clean_prompts(count, 0)))
        options = ("--prompts", listed, "--samples", count, "--detector", "tnc")
        request, rng = parties.request("calibrate", *options), np.random.default_rng(0)
        with spool.open(*spool.traffic()) as entry:
            log = entry.log(Extent(entry.label.profile.calls, sample=True))
        for position in range(count):
            noisy = (log.prediction * rng.uniform(0.8, 1.2)).astype(log.prediction.dtype)
            path = spool.request_path(Signed.load(request).digest, position)
            spool.write(path, Entry(entry.label, replace(log, prediction=noisy)))
        parties.as_provider("submit", request)
        parties.as_auditor("receive")
        parties.as_provider("submit", parties.request("traffic"))
        parties.as_auditor("receive")


def _timed(work: Callable[[], object]) -> float:
    """Seconds of CPU time, or with a GPU, of the clock."""
    if not torch.cuda.is_available():
        return cpu_seconds(work)
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began
