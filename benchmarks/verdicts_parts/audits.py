"""Whole audits of one model by the enclave's own code, without the transport around it."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from enclave.audit.baseline import Baseline
from enclave.audit.confirmation import answer_confirmation
from enclave.audit.confirmation_plan import ConfirmationPlan, audited_prompts
from enclave.audit.intake import Measured, Reduced, prompt_group
from enclave.audit.new_baseline import make_baseline
from enclave.audit.scorer import Scorer
from enclave.audit.scoring import answer_audit
from enclave.detectors.base import Floats, Score
from enclave.detectors.registry import make_detector
from sentinel_core.crypto.cipher import Bytes, Reader, framed
from sentinel_core.documents.detectors import DETECTORS, DetectorSettings
from sentinel_core.documents.model import ModelParts, Parent
from sentinel_core.documents.report import Audit
from sentinel_core.documents.request import Period, Request, Target
from sentinel_core.logs.log import Log
from sentinel_core.logs.prompt import Run, commitment, rerun_prompt
from sentinel_core.v1 import log_pb2
from sentinel_diffusion.parent.probe import ParentProbe

# Nothing is signed here, so one value stands for every key, digest and salt.
_NAME, _SALT = "0" * 64, bytes(32)
_START = datetime(2027, 1, 1, tzinfo=UTC)


class _RememberingScorer(Scorer):
    """Scores each log once, however many audits it is in."""

    def __init__(self, target: Target, baseline: Baseline, model: ModelParts) -> None:
        super().__init__(target, baseline, model)
        self._scores: dict[bytes, Score | None] = {}

    def score(self, features: Floats) -> Score | None:
        if (key := features.tobytes()) not in self._scores:
            self._scores[key] = super().score(features)
        return self._scores[key]


class Auditor:
    """Calibrates on creation. A probe does not depend on the seed, so each is made only once."""

    def __init__(
        self, probe: ParentProbe, calibration: Sequence[bytes], trigger_words: tuple[str, ...]
    ) -> None:
        self._probe, self._words = probe, trigger_words
        self._logs: dict[bytes, Log] = {}
        self._examined: dict[tuple[bytes, int], dict[int, bytes]] = {}
        settings = DetectorSettings(
            name="parent",
            revision=DETECTORS["parent"].revision,
            parent=Parent(digest=_NAME, name="parent", dtype="float32"),
        )
        self._detector = make_detector(settings, probe.profile)
        target = Target(profile=probe.profile, detector=settings)
        self.calibration, baseline = make_baseline(
            Reader(self._calibration_stream(calibration)),
            _request(target, len(calibration)),
            target,
            samples=len(calibration),
            trigger_words=trigger_words,
            salt=_SALT,
            request_digest=_NAME,
        )
        self._target = replace(target, baseline=self.calibration.baseline)
        opened = Baseline.from_bytes(baseline, self.calibration.baseline)
        self._scorer = _RememberingScorer(self._target, opened, ModelParts(_NAME))

    def audit(self, prompts: Sequence[bytes]) -> Audit:
        """The report on these requests, once its flags have been examined."""
        request = _request(self._target, len(prompts))
        rows = self._features([rerun_prompt(each, self._words) for each in prompts])
        samples = [
            Measured(
                commitment=commitment(_SALT, prompt, None),
                prompt=b"",
                group=prompt_group(prompt, row),
                log=Reduced(0, row, _NAME),
                rerun=True,
            )
            for prompt, row in zip(prompts, rows, strict=True)
        ]
        first = answer_audit(request, [self._scorer], samples)
        flagged = [prompts[at] for at in first.with_confirmation("awaited")]
        stream = Reader(self._confirmation_stream(flagged, audited_prompts(request, len(prompts))))
        return answer_confirmation(request, _NAME, [self._scorer], first, stream)

    def _calibration_stream(self, prompts: Sequence[bytes]) -> Iterator[Bytes]:
        confirmer = self._detector.confirmer
        assert confirmer
        reruns = [rerun_prompt(each, self._words) for each in prompts]
        further = {
            each: [run.prompt for run in confirmer.calibration_runs(each)]
            for each in reruns[: confirmer.calibration_prompts]
        }
        self._make([*reruns, *(each for runs in further.values() for each in runs)])
        for prompt, rerun in zip(prompts, reruns, strict=True):
            runs = further.pop(rerun, [])
            yield framed(
                log_pb2.SampleHeader(
                    prompt=prompt, salt=_SALT, target=0, rerun=True, has_calibration_runs=bool(runs)
                )
            )
            yield from self._logs[rerun].tensors()
            yield from self._run_stream(runs)

    def _confirmation_stream(self, prompts: Sequence[bytes], audited: int) -> Iterator[Bytes]:
        sent = set()
        for prompt in prompts:
            rerun = rerun_prompt(prompt, self._words)
            runs = {} if rerun in sent else self._needed_runs(rerun, audited)
            sent.add(rerun)
            yield framed(log_pb2.Reopened(prompt=prompt, salt=_SALT, runs=runs))
            yield from self._run_stream(list(runs.values()))

    def _needed_runs(self, prompt: bytes, audited: int) -> dict[int, bytes]:
        """What a provider runs for one flag, by position in the plan."""
        if (prompt, audited) not in self._examined:
            plan = ConfirmationPlan(self._scorer, _NAME, prompt, audited)
            features: dict[int, Floats] = {}
            while (result := plan.rule(features)) and result.needs:
                rows = self._features([plan.runs[at].prompt for at in result.needs])
                features |= dict(zip(result.needs, rows, strict=True))
            self._examined[prompt, audited] = {at: plan.runs[at].prompt for at in features}
        return self._examined[prompt, audited]

    def _run_stream(self, prompts: Sequence[bytes]) -> Iterator[Bytes]:
        for prompt in prompts:
            yield framed(log_pb2.RunHeader())
            yield from self._logs[prompt].tensors()

    def _features(self, prompts: Sequence[bytes]) -> list[Floats]:
        self._make(prompts)
        return [self._detector.features(self._logs[each]) for each in prompts]

    def _make(self, prompts: Sequence[bytes]) -> None:
        new = [each for each in dict.fromkeys(prompts) if each not in self._logs]
        for at, log in self._probe.logs([Run(each, 0) for each in new]):
            self._logs[new[at]] = log


def _request(target: Target, samples: int) -> Request:
    day = timedelta(days=1)
    return Request(
        id=_NAME[:32],
        kind="traffic" if target.baseline else "calibrate",
        auditor=_NAME,
        provider=_NAME,
        model_digest=_NAME,
        delivery_key=_SALT,
        issued=_START + day,
        deadline=_START + 2 * day,
        targets=(target,),
        samples=samples,
        min_coverage=1.0,
        period=Period(_START, _START + day),
    )
