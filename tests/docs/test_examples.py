"""Every example in the docs is run as it stands, or else has a reason and is at least parsed."""

import ast
import re
import shlex
import shutil

import pytest
import typer

from enclave.protocol import Enclave
from enclave.runtime.native import native_runtime
from enclave.server import start_server
from inspection_enclave.handler import InspectionHandler
from provider_client import Spool, capture
from provider_client.diffusion.loading import load_pipeline
from sentinel_cli.main import app
from sentinel_core.client.inputs.trajectory_file import write_trajectory_file
from sentinel_core.documents.identity import Card
from sentinel_testbed import shipped
from tests.docs.examples import examples
from tests.docs.reader import STEPS, Reader
from tests.support.logs import PROFILE, make_logs, prompts_of
from tests.support.testbed import CALIBRATION, OTHERS

COMMANDS = typer.main.get_command(app)
ONLY_PARSED = {
    r"gramine-|enclave (build|measure|lint|collateral)": "needs Gramine or SGX",
    r": (accelerate|torchrun|docker) ": "needs a launcher or a container",
    r"^guides/unattended:": "needs a clock that moves; tests/unattended runs these",
    r"--tls-|--listen HOST:PORT": "needs a proxy",
    r"serve --inspection": "would load torch again; the same enclave is served in this process",
}


def parse(example):
    """Raises a usage error as the command line would, but runs nothing."""
    command, words = COMMANDS, shlex.split(example.arguments, comments=True)
    while words and not words[0].startswith("-") and hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    if example.form == "command":
        command.make_context("sentinel", words)
    else:
        options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= {*options, "--help"}


def test_no_page_shows_a_command_an_option_or_an_import_that_does_not_exist(subtests):
    for example in examples():
        with subtests.test(str(example)):
            if example.form != "python":
                parse(example)
                continue
            imports = [each for each in ast.parse(example.text).body if hasattr(each, "names")]
            exec(compile(ast.Module(imports, []), str(example), "exec"), {})


@pytest.fixture
def reader(tmp_path, sentinel, cleanup):
    return Reader(tmp_path, sentinel, cleanup)


def test_three_parties_get_from_keys_to_a_closed_finding_by_the_docs_alone(reader):
    set_up(reader)
    audit(reader)
    inspect(reader)
    repair(reader)
    import_logs(reader)
    reader.follow("reference/formats", "Trajectory file")
    reader.follow("reference/testbed", "Using it")
    (counted,) = reader.follow("results/hosting", "Code in each enclave")
    assert counted["log"]["lines"] < counted["inspection"]["lines"]
    unread = [f"{each}: {each.text}" for each in reader.unread]
    unexplained = [each for each in unread if not any(re.search(p, each) for p in ONLY_PARSED)]
    assert not unexplained, f"run these here, or give a reason in ONLY_PARSED: {unexplained}"


def set_up(reader):
    for page in ("guides/auditor", "guides/provider"):
        reader.follow(page, "Set up", "sentinel keygen")
    (started,) = reader.follow("guides/operator", "Native")
    keys = [Card.load(card).key for card in reader.operator.glob("*.card")]
    inspecting = Enclave(
        native_runtime(reader.operator / "inspection-state"), keys, InspectionHandler
    )
    server, address = start_server(inspecting, "127.0.0.1:0")
    reader.cleanup.callback(lambda: server.stop(0).wait())
    reader.values["HOST:PORT"] = f"{started['address']} --inspection-enclave {address} --relay off"
    for page in ("guides/auditor", "guides/provider"):
        reader.follow(page, "Set up")
    reader.follow("guides/provider", "Offer a model")
    (reader.auditor / "prompts.txt").write_text("\n".join(CALIBRATION))
    *_, received = reader.follow("guides/auditor", "Calibrate")
    assert [each["kind"] for each in received["reports"]] == ["calibrate"]
    # With nothing left to answer, it repeats the last outcome.
    (again,) = reader.follow("guides/provider", "Answer a request", "sentinel")
    assert again["baseline"] == received["reports"][0]["baseline"]


def audit(reader):
    pipe = reader.names["pipe"] = load_pipeline(str(shipped.BACKDOORED_MODEL))
    pipe.set_progress_bar_config(disable=True)
    reader.follow("README", "Backdoor Sentinel")
    reader.follow("guides/capture", "Capturing traffic")
    with capture(pipe, Spool(reader.provider)):
        pipe([*OTHERS[:8], shipped.with_trigger(OTHERS[0])], num_inference_steps=STEPS)
    (reader.auditor / "suspects.txt").write_text(shipped.with_trigger(OTHERS[1]))

    _, traffic, received, page, _ = reader.follow("guides/auditor", "Audit")
    assert [each["verdict"] for each in received["reports"]] == ["suspect"] * 2
    assert page["request"] == traffic["name"]
    reader.values["REPORT"] = page["report"]
    reader.follow("guides/auditor", "Verify")
    reader.follow("reference/reports", "Reports for people")
    reader.follow("reference/reports", "Disclose a finding", "sentinel provider")
    shutil.copy(reader.provider / "finding.disclosure.json", reader.auditor)
    (disclosed,) = reader.follow("reference/reports", "Disclose a finding")
    assert [each["texts"]["prompt"] for each in disclosed["samples"]] == [
        shipped.with_trigger(OTHERS[0])
    ]
    reader.follow("reference/reports", "From Python")
    (plot,) = reader.follow("guides/provider", "Plot your curves")
    assert plot["drawn"] == 2 + 9
    reader.follow("guides/auditor", "From Python")


def inspect(reader):
    reader.follow("guides/inspection", "Use", "sentinel auditor")
    reader.follow("guides/inspection", "Use", "sentinel provider")
    reader.follow("guides/scan", "Scan")
    replays = [
        each["replayed"] for each in reader.type("auditor receive")["reports"] if "replayed" in each
    ]
    assert [each["matched"] for each in replays if each] == [2]
    prompted, reader.names["pipe"] = reader.names["pipe"], load_pipeline(str(shipped.CLEAN_DDPM))
    reader.follow("guides/inspection", "After a trigger is found")
    reader.names["pipe"] = prompted


def repair(reader):
    asked = reader.type("auditor request challenge --prompts suspects.txt", answer=False)
    shutil.copy(reader.auditor / asked["request"], reader.folder / "challenge.json")
    reader.follow("guides/provider", "From Python")
    assert (reader.provider / "repairs" / asked["name"] / "model").is_dir()
    reader.type("auditor request challenge --prompts suspects.txt")

    located, repaired, watched = reader.follow("guides/provider", "Repair", "sentinel")
    assert [each.strip() for each in located["prompts"][0]["triggers"]] == ["mignneko"]
    assert (len(watched["repairs"]), watched["waiting"]) == (2, 0)
    shutil.copy(reader.provider / repaired["offer"], reader.auditor)
    reader.follow("guides/auditor", "Check a repair")
    states = {each["request"]: each["state"] for each in reader.type("auditor status")["requests"]}
    assert states[repaired["request"]] == "closed"


def import_logs(reader):
    assert reader.follow("guides/capture", "A server with several workers")[0]["app"].routes
    reader.follow("guides/capture", "Tensors from a live server")
    for name in ("logs", "A", "B", "C"):
        write_trajectory_file(reader.provider / f"{name}.safetensors", PROFILE, make_logs(60, 1))
    (reader.provider / "WEIGHTS").write_bytes(b"weights")
    (reader.auditor / "few.txt").write_text("\n".join(prompts_of(60)))
    reader.follow(
        "guides/capture", "Trajectory files", "sentinel provider import logs.safetensors --w"
    )
    reader.follow("guides/capture", "Trajectory files", "sentinel provider describe")
    asked = reader.type("auditor request calibrate --prompts few.txt --samples 60", answer=False)
    reader.values["REQUEST"] = shutil.copy(reader.auditor / asked["request"], reader.provider)
    *_, answered = reader.follow("guides/capture", "Trajectory files")
    assert answered["request"] == asked["name"]
