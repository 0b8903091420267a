"""Each role at its own command line, on imported logs, against an enclave process."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from provider_client.evaluation import auroc
from sentinel_core.client.inputs.trajectory_file import write_trajectory_file
from tests.support.logs import PROFILE, make_logs, profile_of, prompts_of


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_trajectory_file("calibration.st", PROFILE, make_logs(120, 1))
    write_trajectory_file("clean.st", PROFILE, make_logs(60, 2))
    write_trajectory_file("triggered.st", PROFILE, make_logs(30, 3, spike_at=4))
    return tmp_path


@pytest.fixture
def appliance(folder, sentinel):
    for role in ("provider", "auditor"):
        assert sentinel("keygen", role, "--name", f"The {role}\x1b[2J")[0] == 0
    serve = ["enclave", "serve", "provider.card", "auditor.card", "--listen", "127.0.0.1:0"]
    command = [sys.executable, "-m", "sentinel_cli", *serve, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            started = json.loads(process.stdout.readline())
            assert started["simulated"]
            for card in ("provider.card", "auditor.card"):
                sentinel("policy", "init", card, "--simulated", "--enclave", started["address"])
            yield
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


@pytest.mark.parametrize("detector", ["tiles", "tnc"])
def test_imported_logs_go_from_keys_to_a_verified_verdict(appliance, folder, sentinel, detector):
    (folder / "weights.bin").write_bytes(b"weights")
    (folder / "prompts.txt").write_text("\n".join(prompts_of(60)))

    def ask(*arguments):
        code, shown = sentinel("auditor", "request", *arguments, "offer.json")
        assert code == 0, shown
        return shown["request"]

    assert sentinel("provider", "import", "calibration.st", "--weights", "weights.bin")[0] == 0
    assert sentinel("provider", "describe")[0] == 0
    calibration = ask("calibrate", "--traffic", "--samples", 120, "--detector", detector)
    assert sentinel("provider", "submit", calibration)[0] == 0
    assert sentinel("auditor", "receive")[0] == 0

    challenge = ask("challenge", "--prompts", "prompts.txt")
    assert sentinel("provider", "import", "clean.st", "--request", challenge)[1] == {"imported": 60}
    code, shown = sentinel("provider", "submit", challenge)
    assert (code, shown["verdict"], shown["simulated"]) == (0, "clean", True)
    assert sentinel("provider", "submit", ask("traffic", "--samples", 999))[1]["coverage"] == 1

    sentinel("provider", "import", "triggered.st", "--weights", "weights.bin")
    assert sentinel("provider", "submit", ask("traffic"))[0] == 3
    code, shown = sentinel("auditor", "receive")
    (report,) = [each["report"] for each in shown["reports"] if each["verdict"] == "suspect"]
    assert code == 3
    code, shown = sentinel("auditor", "status")
    states = [each["state"] for each in shown["requests"]]
    assert (code, states) == (3, ["calibrated", "clean", "clean", "suspect"])

    verify = ("auditor", "verify", report, "--policy", "auditor-policy.toml")
    code, text = sentinel(*verify, as_json=False)
    assert code == 3
    assert all(each in text for each in ("SUSPECT", "SIMULATED", "The provider<U+001B>[2J"))
    (folder / report).write_text((folder / report).read_text()[:-20])
    code, shown = sentinel(*verify)
    assert (code, shown["error"]) == (5, "VerificationError")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("auditor status", 1, "sentinel keygen auditor"),
        ("auditor verify nothing.json", 1, "auditor-policy.toml: No such file"),
        ("auditor request traffic offer.json --since 01/02/2027", 2, "2027-01-31"),
        ("policy init clean.st", 2, "--simulated"),
        ("provider import clean.safetensors", 2, "--weights"),
        ("keygen operator", 2, "provider"),
        ("demo --out .", 1, "not an empty folder"),
    ],
)
def test_a_mistake_gets_its_cause_and_exit_code(folder, sentinel, arguments, code, cause):
    found, shown = sentinel(*arguments.split())
    assert found == code
    assert cause in shown["message"]


FILES = ("--calibration", "calibration.st", "--clean", "clean.st", "--triggered", "triggered.st")


@pytest.mark.parametrize("detector", ["tiles", "tnc"])
def test_evaluate_separates_what_is_plainly_different(folder, sentinel, detector):
    code, shown = sentinel("evaluate", *FILES, "--detector", detector)
    assert code == 0
    assert shown["auroc"] > 0.99
    assert shown["detection_rate"] > 0.95
    assert shown["false_alarm_rate"] < 0.1


def test_evaluate_refuses_files_of_different_profiles(folder, sentinel):
    other = profile_of(steps=30)
    write_trajectory_file("clean.st", other, make_logs(5, 2, other))
    code, shown = sentinel("evaluate", *FILES)
    assert code == 1
    assert "clean.st does not fit the calibration's profile" in shown["message"]


def test_auroc_is_the_share_of_pairs_in_order():
    clean, triggered = np.random.default_rng(0).integers(0, 6, (2, 40)) + np.array([[0], [1]])
    difference = triggered[:, None] - clean
    assert auroc(clean, triggered) == pytest.approx(
        np.mean((difference > 0) + (difference == 0) / 2)
    )
