import json

import detection
import pytest
from detection_parts.peers.comparison import compare
from detection_parts.separation import Cell
from detection_parts.subjects import Counts
from detection_parts.subjects import testbed_subject as subject_of

from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_testbed.cases import Suite
from sentinel_testbed.shipped import BACKDOORED_MODEL, CLEAN_MODEL
from sentinel_testbed.suites import DEVELOPMENT, SHIPPED, SUITES

SUITE = Suite(attacks=(SHIPPED,), benign=DEVELOPMENT.benign)


@pytest.fixture
def benchmark(tmp_path, capsys):
    def run(*arguments):
        code = detection.main(["--json", "--cache", str(tmp_path), *map(str, arguments)])
        output = capsys.readouterr()
        return output.err if code else json.loads(output.out)

    return run


def test_the_parent_leads_the_figures_and_a_second_run_resumes(benchmark, monkeypatch):
    monkeypatch.setitem(SUITES, "reporting", SUITE)
    monkeypatch.setattr(type(SHIPPED), "model", lambda _: BACKDOORED_MODEL)
    options = [
        "--counts",
        "60",
        "6",
        "--images",
        "2",
        "--peer-prompts",
        "2",
        "--methods",
        "parent",
        "navit2i",
    ]
    figures = benchmark(*options, "--sections", "attacks", "peers")
    assert (figures["mean_auroc"], figures["detection_rate"]) == (1, 1)
    assert figures["passes_per_prompt"] <= 6
    assert figures["attacks"]["shipped"]["attack_success"] == 1
    assert "stated_sensitivity" in figures["attacks"]["shipped"]["ddim"]["parent"]
    assert figures["best_peer"] == "navit2i"

    monkeypatch.delattr(ParentProbe, "logs")
    assert benchmark(*options, "--sections", "attacks", "peers") == figures


def test_a_model_of_the_users_is_measured_on_its_prompt_files(benchmark, tmp_path):
    prompts = SHIPPED.clean_prompts(64, seed=1)
    for name, some in {"calibration": prompts[:60], "clean": prompts[60:]}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(some))
    figures = benchmark(
        *("--model", BACKDOORED_MODEL, "--parent", CLEAN_MODEL, "--methods", "parent"),
        *("--calibration", tmp_path / "calibration.txt", "--clean", tmp_path / "clean.txt"),
    )
    assert figures["false_alarm_rate"] <= 0.25
    assert "mean_auroc" not in figures


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--cases nothing", "no case nothing"),
        ("--parent somewhere", "need --model"),
        ("--counts 10 10", "at least 50 prompts"),
    ],
)
def test_bad_options_are_refused_with_their_cause(benchmark, arguments, cause):
    assert cause in benchmark(*arguments.split())


def test_larger_counts_extend_smaller_ones_and_no_clean_request_calibrates():
    small, large = (subject_of(SUITE, SHIPPED, each) for each in (Counts(50, 10), Counts(500, 100)))
    assert large.reduced(Counts(50, 10)).trials == small.trials
    calibration = {each.prompt for each in large.trials["calibration"]}
    assert not calibration & {each.prompt for each in large.trials["clean"]}


def test_peers_are_compared_on_the_same_requests():
    def cell(method, clean, triggered):
        return Cell(method, "model", "ddim", {"clean": clean, "triggered": triggered}, passes=4)

    figures = compare(
        [
            cell("parent", [0, 2, 99], [1, 3, -99]),
            cell("ufid", [1, 3], [0, 2]),
            cell("navit2i", [0, 3], [1, 2]),
        ],
        "parent",
    )
    assert (figures["best_peer"], figures["best_peer_mean_auroc"]) == ("navit2i", 0.5)
    assert figures["error_ratio"] == 0.5
