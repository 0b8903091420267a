import json
from types import SimpleNamespace

import pytest

from sentinel_cli.main import main
from tests.support.world import World


@pytest.fixture
def no_waiting(monkeypatch):
    """Retries follow each other at once."""
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda seconds: None))


@pytest.fixture
def world(tmp_path, no_waiting):
    """Has keys, policies and an offer."""
    world = World(tmp_path)
    world.describe()
    return world


@pytest.fixture
def calibrated(world):
    world.calibrate()
    world.wire.sent.clear()
    world.wire.received.clear()
    return world


@pytest.fixture
def sentinel(capsys):
    """Runs a command in this process, and returns its exit code and its JSON object or text."""

    def run(*arguments, as_json=True):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), *(["--json"] if as_json else [])])
        output = capsys.readouterr()
        return ended.value.code or 0, json.loads(output.out) if as_json else output.out + output.err

    return run
