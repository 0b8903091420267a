import json
import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def test_a_kill_of_each_role_loses_nothing():
    command = [sys.executable, SOAK, "--kills=3", "--no-model", "--json"]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert {job.split()[0] for job in figures["kills_by_job"]} == {"provider", "enclave", "auditor"}
    assert figures["acknowledged_baselines"] >= 2
