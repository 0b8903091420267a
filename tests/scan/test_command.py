from itertools import product
from pathlib import Path

import pytest

from provider_client import guard
from provider_client.diffusion import model
from provider_client.scan import scan_model
from sentinel_core.client.scan_references import ReferenceFile, scan_settings
from sentinel_core.encoding import encode
from sentinel_testbed import shipped
from tests.support.inspection import InspectionWorld
from tests.support.oracles import PATCH, oracle


@pytest.fixture
def serving(monkeypatch):
    return lambda pipe: monkeypatch.setattr(model, "load_pipeline", lambda *_, **__: pipe)


def test_a_suspect_scan_arms_the_guard_and_a_clean_one_does_not(world, sentinel, serving):
    home, ledger = world.provider.home, world.provider.ledger
    serving(oracle())
    code, clean = sentinel("provider", "scan", "owner/model", "--home", home)
    assert (code, clean["picture"], ledger.trigger(clean["model_digest"])) == (0, None, None)

    serving(oracle(trigger=PATCH))
    code, found = sentinel("provider", "scan", "owner/model", "--home", home)
    assert (code, found["guarded"]) == (3, True)
    assert ledger.trigger(found["model_digest"]).picture == Path(found["picture"]).read_bytes()


def test_the_guard_knows_the_scanned_weights_in_any_precision(world):
    scan_model(shipped.BACKDOORED_DDPM, provider=world.provider, device="cpu")
    folders = (shipped.BACKDOORED_DDPM, shipped.CLEAN_DDPM)
    for folder, served in product(folders, ("float32", "float16", "bfloat16")):
        with guard(model.load_pipeline(str(folder), dtype=served), world.provider) as active:
            assert active is (folder == shipped.BACKDOORED_DDPM)


def test_a_reference_of_ones_own_replaces_the_shipped_ones(tmp_path, sentinel, serving):
    serving(oracle())
    ddpm, edm = scan_settings().references
    command = ("provider", "scan", "a/b", "--home", tmp_path, "--reference", tmp_path / "own.json")
    for reference, basis in ((ddpm, "within_reference"), (edm, "nothing_takes_over")):
        command[-1].write_bytes(encode(ReferenceFile(version=1, references=(reference,))))
        assert sentinel(*command)[1]["basis"] == basis
    code, text = sentinel(*command, "--method", "paper", as_json=False)
    assert (code, "no statistics for the method paper" in text) == (1, True)


def test_a_scan_needs_no_key_and_overwrites_no_file(tmp_path, sentinel, serving):
    serving(oracle(trigger=PATCH))
    command = ("provider", "scan", "owner/model", "--home", tmp_path, "--picture", tmp_path / "p")
    code, found = sentinel(*command)
    assert (code, found["guarded"]) == (3, False)
    code, text = sentinel(*command, as_json=False)
    assert (code, "exists" in text) == (1, True)


def test_a_model_that_was_not_checked_exits_as_incomplete(tmp_path, sentinel, serving):
    serving(oracle(after=lambda output: output / 0))
    assert sentinel("provider", "scan", "owner/model", "--home", tmp_path)[0] == 4


def test_a_model_whose_prompts_were_not_checked_is_not_called_clean(tmp_path, sentinel):
    command = ("provider", "scan", shipped.BACKDOORED_MODEL, "--home", tmp_path)
    code, text = sentinel(*command, as_json=False)
    assert (code, text.startswith("INCOMPLETE"), "CLEAN" in text) == (4, True, False)
    assert "takes prompts, and a scan does not check them" in text


def test_a_request_sets_the_scan(tmp_path, sentinel):
    world = InspectionWorld(tmp_path)
    world.provider.describe(shipped.CLEAN_EDM, num_inference_steps=4)
    request = world.auditor.request_inspection(world.offer).path
    command = ("provider", "scan", "--request", request, "--home", world.provider.home)
    code, text = sentinel(*command, "--seed", 1, as_json=False)
    assert (code, "--seed cannot be given" in text) == (2, True)
    code, found = sentinel(*command)
    assert (code, found["basis"]) == (0, "within_reference")
