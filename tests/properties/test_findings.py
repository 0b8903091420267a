"""Inputs on which a parser once crashed under fuzzing, or took all memory."""

import json
from datetime import datetime

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load, save

from auditor_client.reports.page.render import render_page
from fuzz.targets import prepare
from sentinel_core.documents.report import Calibration
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.v1 import log_pb2
from sentinel_core.verify.report import verify_bundle
from tests.support.reports import BASELINE, Notary

DEEP = b"[" * 2000 + b"]" * 2000


def edited(seed, path, value):
    tree = node = json.loads(seed)
    *parents, last = path.split(".")
    for key in parents:
        node = node[key]
    node[last] = value
    return json.dumps(tree).encode()


@pytest.mark.parametrize(
    ("name", "data"),
    [("policy", b"a = " + DEEP), ("manifest", b"a = " + DEEP), ("prompt", DEEP)],
    ids=["policy", "manifest", "prompt"],
)
def test_deep_nesting_is_refused(name, data, tmp_path):
    with pytest.raises(InputError):
        prepare(name, tmp_path).parse(data)


def test_a_count_beyond_any_float_is_refused(tmp_path):
    target = prepare("result", tmp_path)
    (seed,) = [each for each in target.seeds if b"held_out" in each and b"verdict" not in each]
    with pytest.raises(InputError, match="false_alarms"):
        target.parse(edited(seed, "result.false_alarms", 10**400))


def test_a_time_at_the_end_of_the_calendar_has_a_page(tmp_path):
    notary = Notary(tmp_path)
    last = datetime.fromisoformat("9999-12-31T23:59:59-23:59")
    result = Calibration(baseline=BASELINE, samples=50, set_aside=0, held_out=50, false_alarms=0)
    bundle = notary.bundle(replace(notary.calibration(), deadline=last), result)
    assert "due 9999-12-31" in render_page(verify_bundle(bundle, notary.policy), "report", None)


@pytest.mark.parametrize(("tensor", "shape"), [("alpha", 3), ("condition", (2, 2))])
def test_a_tensor_of_a_type_that_numpy_lacks_is_refused(tensor, shape, tmp_path):
    target = prepare("trajectories", tmp_path)
    data = save(load(target.seeds[0]) | {tensor: np.ones(shape, "u1")}, {"prediction_type": "flow"})
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U8"', b'"F8_E4M3"')
    with pytest.raises(InputError, match="F8_E4M3"):
        target.parse(len(header).to_bytes(8, "little") + header + data[end:])


def test_a_segment_key_of_the_wrong_length_is_damage(tmp_path):
    target = prepare("spool_entry", tmp_path)
    header = log_pb2.SpoolHeader.FromString(target.seeds[1][1:])
    header.prediction[0].key = b"short"
    with pytest.raises(DamagedFileError):
        target.parse(b"\1" + header.SerializeToString())


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("unet.tensor_bytes", 10**400),
        # The library would fill the gap below this id.
        ("tokenizer.description.backend.model.vocab.?", 2**24),
        # The library panics, which no `except Exception` catches.
        ("tokenizer.description.backend.model.continuing_subword_prefix", "long"),
    ],
    ids=["size", "token id", "panic"],
)
def test_a_model_s_description_cannot_bring_the_enclave_down(path, value, tmp_path):
    target = prepare("model_description", tmp_path)
    with pytest.raises(InputError):
        target.parse(edited(target.seeds[0], f"components.{path}", value))
