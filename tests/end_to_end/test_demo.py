import json
import os
import subprocess
import sys
from pathlib import Path


def test_the_demo_finds_the_backdoor_and_repairs_it(tmp_path, sentinel):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-cache")}
    command = [sys.executable, "-m", "sentinel_cli", "demo", "--json"]
    finished = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    shown = json.loads(finished.stdout)

    assert shown["simulated"]
    assert (shown["clean_audit"], shown["triggered_audit"]) == ("clean", "suspect")
    assert shown["detection_rate"] >= 0.85
    assert shown["false_alarm_rate"] <= 0.05
    assert shown["baseline_after_restart"] == "kept"
    assert shown["attack_success_before"] >= 0.95
    assert shown["attack_success_after"] <= 0.02
    assert shown["audit_after_detox"] == "clean"
    assert Path(shown["picture"]).stat().st_size > 1000

    assert sentinel("auditor", "verify", shown["report"], "--policy", shown["policy"])[0] == 3
    code, status = sentinel("auditor", "status", "--home", Path(shown["policy"]).parent)
    assert (code, status["requests"][2]["state"]) == (0, "closed")
    code, located = sentinel(
        "provider", "locate", shown["report"], "--home", tmp_path / "sentinel-demo" / "provider"
    )
    triggers = [each.strip() for prompt in located["prompts"] for each in prompt["triggers"]]
    assert max(triggers, key=triggers.count) == "mignneko"
