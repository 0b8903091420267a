"""Somebody who types what the docs say, in one folder for each role, and carries files between."""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir

from sentinel_cli.output import INCOMPLETE, SUSPECT
from sentinel_testbed import shipped
from tests.docs.examples import examples

STEPS = 6
# All that differs from the docs: the shipped model for a real one, less work, and simulation.
SUBSTITUTIONS = {
    "describe MODEL": f"describe MODEL --encoder {shlex.quote(str(shipped.CLEAN_MODEL))}",
    " MODEL": f" {shlex.quote(str(shipped.BACKDOORED_MODEL))}",
    " PARENT": f" {shlex.quote(str(shipped.CLEAN_MODEL))}",
    '"path/to/parent"': repr(str(shipped.CLEAN_MODEL)),
    '"path/to/model"': repr(str(shipped.BACKDOORED_MODEL)),
    "describe(pipe,": f"describe(pipe, encoder={str(shipped.CLEAN_MODEL)!r},",
    "--steps 50": f"--steps {STEPS}",
    "num_inference_steps=50": f"num_inference_steps={STEPS}",
    "float16": "float32",
    "calibrate --prompts prompts.txt": "calibrate --prompts prompts.txt --samples 120",
    "inspect --replay": "inspect --replay --samples 2",
    "--measurement enclave-build": "--simulated",
    "init auditor.card": "init auditor.card --allow-inspection --allow-traffic-replay",
    '--hook "COMMAND"': '--hook "true" --once',
}


def serve(arguments, folder, cleanup):
    """Runs `enclave serve` on free ports until the cleanup. Returns what it printed."""
    command = [sys.executable, "-m", "sentinel_cli", *arguments, "--listen=127.0.0.1:0", "--json"]
    process = cleanup.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
    cleanup.callback(process.terminate)
    return json.loads(process.stdout.readline())


class Reader:
    """`values` fills the docs' placeholders, and `names` is what their Python takes as given."""

    def __init__(self, folder, sentinel, cleanup):
        self.folder, self._sentinel, self.cleanup = folder, sentinel, cleanup
        # The quick start has a folder, and a test, of its own.
        self.unread = [e for e in examples() if e.form != "mention" and e.page != "quickstart"]
        self.values, self.names = {}, {}
        self.provider, self.auditor, self.operator = homes = [
            folder / f"{role}-home" for role in ("provider", "auditor", "operator")
        ]
        for home in homes:
            home.mkdir()

    def follow(self, page, heading, start=""):
        """Runs the section's unread examples that begin so. Returns what each command printed."""
        chosen = [
            each
            for each in self.unread
            if (each.page, each.heading) == (page, heading) and each.text.startswith(start)
        ]
        assert chosen, f"{page}.md has no such example under {heading!r}"
        self.unread = [each for each in self.unread if each not in chosen]
        return [self._run(each) for each in chosen]

    def type(self, line, *, answer=True):
        arguments = shlex.split(line, comments=True)
        home = self._home_of(arguments)
        if arguments[:2] == ["enclave", "serve"]:
            return serve(arguments, self.operator, self.cleanup)
        with chdir(home):
            code, shown = self._sentinel(*arguments)
        assert code in (0, SUSPECT, INCOMPLETE), (line, shown)
        if arguments[0] == "keygen":
            for other in {self.provider, self.auditor, self.operator} - {home}:
                shutil.copy(home / shown["card"], other)
        if arguments[:2] == ["provider", "describe"]:
            shutil.copy(home / shown["offer"], self.auditor)
        if arguments[:2] == ["auditor", "request"] and answer:
            shutil.copy(home / shown["request"], self.provider)
            assert self.type("provider run")["request"] == shown["name"]
        return shown

    def _run(self, example):
        text = example.text if example.form == "python" else example.arguments
        for old, new in (SUBSTITUTIONS | self.values).items():
            text = text.replace(old, str(new))
        if example.form == "command":
            return self.type(text)
        with chdir(self.folder):
            exec(compile(text, str(example), "exec"), names := dict(self.names))
        return names

    def _home_of(self, arguments):
        role = arguments[1] if arguments[0] == "keygen" else arguments[0]
        if role == "policy":
            role = "auditor" if "provider.card" in arguments else "provider"
        return {"auditor": self.auditor, "enclave": self.operator}.get(role, self.provider)
