"""The base install from a wheel, outside the checkout and without torch."""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.logs import make_logs, profile_of

CHECKOUT = Path(__file__).parents[2]


def test_the_base_install_serves_every_role_but_the_model(calibrated, tmp_path):
    def run(*command, expect=0):
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert finished.returncode == expect, finished.stdout + finished.stderr
        return finished.stdout

    pip = (sys.executable, "-m", "pip", "--quiet")
    run(*pip, "wheel", "--no-deps", CHECKOUT)
    run(sys.executable, "-m", "venv", "--without-pip", "base")
    (wheel,) = tmp_path.glob("*.whl")
    locked = ("--constraint", CHECKOUT / "constraints.txt")
    run(*pip, "--python", "base/bin/python", "install", "--no-compile", *locked, wheel)
    (site,) = tmp_path.glob("base/lib/*/site-packages")
    assert not (site / "torch").exists()
    assert list(site.glob("sentinel_host/gramine/manifests/*"))
    assert list(site.glob("sentinel_testbed/weights/backdoored/unet/*.safetensors"))

    sentinel = "base/bin/sentinel"
    report = calibrated.provider.submit(calibrated.challenge()).path
    run(sentinel, "auditor", "verify", report, "--policy", calibrated.policy_file("auditor"))
    run("base/bin/python", "-c", "import enclave.__main__, provider_client")
    half = profile_of(dtype="bfloat16")
    files = {
        name: calibrated.trajectory_file(make_logs(60, seed, half, spike), half)
        for seed, (name, spike) in enumerate(
            {"calibration": None, "clean": None, "triggered": 2}.items()
        )
    }
    options = [f"--{name}={path}" for name, path in files.items()]
    assert json.loads(run(sentinel, "evaluate", *options, "--json"))["auroc"] > 0.99
    assert "[provider]" in json.loads(run(sentinel, "demo", "--json", expect=1))["message"]
