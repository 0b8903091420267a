import random
from contextlib import ExitStack

import pytest
import torch

from tests.end_to_end.test_repair_loop import Training


@pytest.fixture
def cleanup(monkeypatch):
    """The auditor's seeds are fixed. Training and a scan's search are left to their own tests."""
    draws = random.Random(0)
    monkeypatch.setattr(random, "SystemRandom", lambda: draws)
    monkeypatch.setattr("provider_client.repair.prompt.run.repair", Training())
    monkeypatch.setattr("inspection_enclave.scan.run.find", lambda *_: None)
    monkeypatch.setattr("inspection_enclave.scan.run.decide", lambda *_: "nothing_takes_over")
    with ExitStack() as stack, torch.random.fork_rng():
        torch.manual_seed(0)
        yield stack
