"""The provider's picture must show the decision that the enclave made."""

import numpy as np
import pytest

from provider_client import plot_curves
from sentinel_core.errors import InputError
from tests.support.logs import make_logs


def audited(world, detector):
    world.calibrate(detector=detector)
    world.serve(make_logs(12, 2) + make_logs(4, 3, spike_at=4))
    return world.audit_traffic()


@pytest.mark.parametrize("detector", ["tnc", "tiles"])
def test_what_lies_above_the_drawn_threshold_is_what_was_flagged(world, detector):
    audit = audited(world, detector).verified.audit
    sent = len(world.wire.sent)
    plot = plot_curves(world.provider)
    (curves,) = plot.curves
    crossings = (curves.differences > curves.limit).any(axis=1)
    above = crossings.any(axis=1)
    if curves.views:
        assert np.array_equal(above, curves.views["curve"] > 1)
        above = np.max([*curves.views.values()], axis=0) > 1
    assert np.flatnonzero(above).tolist() == audit.positions("flagged")
    assert crossings[12:, 4].all()
    assert plot.path.read_bytes().startswith(b"\x89PNG")
    assert plot.path.stat().st_mode & 0o777 == 0o600
    assert len(world.wire.sent) == sent


def test_logs_that_have_expired_are_counted_and_not_drawn(world, sentinel):
    command = ("provider", "plot", "--home", world.provider.home)
    assert "no challenge or traffic audit" in sentinel(*command)[1]["message"]
    answer = audited(world, "tnc")
    *expired, last = world.provider.spool.traffic()
    for path in expired:
        path.unlink()
    code, shown = sentinel(*command, answer.path, "--out", world.folder / "curves.svg")
    assert (code, shown["drawn"], shown["gone"], shown["simulated"]) == (0, 1, 15, True)
    assert "SIMULATED" in (world.folder / "curves.svg").read_text()
    last.unlink()
    with pytest.raises(InputError, match="holds no checked log"):
        plot_curves(world.provider)
