"""An inspection checks logs that are sent again against the digests of the first report."""

from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from provider_client.models.store import ModelStore
from provider_client.requests.selection import LogSelection
from sentinel_core.errors import DamagedFileError, TransportError
from sentinel_core.logs.log import log_digest
from sentinel_core.logs.profile import Sampler
from tests.end_to_end.test_bad_parties import lose_outcome
from tests.support.logs import PROFILE, make_logs


def submission_of(world, verified):
    digest, provider = verified.report.request_digest, world.provider
    return LogSelection(verified.request, digest, provider.spool, provider.identity)


def assert_resent(world, verified, logs):
    selection = submission_of(world, verified)
    for position, (result, log) in enumerate(zip(verified.audit.samples, logs, strict=True)):
        _, resent = selection.resend(position)
        assert np.array_equal(resent.sample, log.sample[: selection.extents[0].calls])
        cut = selection.extents[0].cut(resent)
        assert log_digest(selection.sample_salt(position), cut) == result.log_digest


def test_an_answered_challenge_keeps_its_logs(calibrated):
    logs = make_logs(5, 2)
    verified = calibrated.provider.submit(calibrated.challenge(logs)).verified
    assert_resent(calibrated, verified, logs)


def test_a_log_that_is_gone_does_not_shift_the_others(calibrated):
    logs = make_logs(5, 2)
    calibrated.serve(logs)
    selection = submission_of(calibrated, calibrated.audit_traffic().verified)
    calibrated.provider.spool.traffic()[0].unlink()
    assert np.array_equal(selection.resend(1)[1].prediction, logs[1].prediction)
    for position in (0, 5):
        with pytest.raises(DamagedFileError):
            selection.resend(position)


def test_embeddings_that_differ_each_time_change_neither_a_retry_nor_a_resend(world, monkeypatch):
    rng = np.random.default_rng(0)
    encoder = SimpleNamespace(embed=lambda texts: rng.normal(size=(len(texts), 4)))
    monkeypatch.setattr(ModelStore, "encoder", lambda *_: encoder)
    monkeypatch.setattr(ModelStore, "load_encoder", lambda *_: "e" * 64)
    sampler = Sampler(
        pipeline="P", takes_prompt=True, scheduler="S", scheduler_config={}, arguments={}
    )
    profile = replace(PROFILE, sampler=sampler)
    world.describe(profile)
    world.serve(make_logs(100, 1), profile=profile)
    calibration = world.auditor.request_calibration(
        world.offer, traffic=True, samples=100, short=True
    )
    world.provider.submit(calibration.path)
    world.auditor.receive()
    since = datetime.now(UTC)
    world.serve(logs := make_logs(70, 2), profile=profile)
    request = world.auditor.request_traffic(world.offer, since=since).path
    world.wire.to_client = lose_outcome
    with pytest.raises(TransportError):
        world.provider.submit(request)
    world.wire.repair()
    verified = world.provider.submit(request).verified
    world.auditor.receive()
    assert len(world.auditor.status()[-1].results) == 1
    assert submission_of(world, verified).resend(69)[1].condition.shape == (4,)
    assert_resent(world, verified, logs)
