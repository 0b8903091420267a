"""The quick start, typed from top to bottom in one folder."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

from tests.docs.examples import ROOT
from tests.docs.reader import serve

# What a reader compares with the page. Names, digests and counts differ from run to run.
_OUTCOME = re.compile(
    r"\b(?:CLEAN|SUSPECT|INCOMPLETE|calibrated|closed|clean \(simulated\)|mignneko)(?!\w)"
)


def follow_quickstart(sentinel, cleanup):
    """Yields each output that the page shows, with that of the commands before it."""
    addresses, printed = [], []
    for block in MarkdownIt().parse((ROOT / "docs/quickstart.md").read_text("utf-8")):
        if block.info == "python":
            exec(compile(block.content, "quickstart", "exec"), {})
        elif block.info == "text":
            yield block.content, printed[-1]
        elif block.type == "code_block":
            for line in re.findall("^sentinel (.*)", block.content, re.MULTILINE):
                words = [_expanded(word) for word in shlex.split(line)]
                if words[:2] == ["enclave", "serve"]:
                    started = serve(words, Path.cwd(), cleanup)
                    addresses = ["--enclave", started["address"], "--relay", started["relay"]]
                    continue
                more = addresses if words[:2] == ["policy", "init"] else []
                if words[:4] == ["auditor", "request", "calibrate", "--home"]:
                    # The stand-in for the repair needs no good baseline.
                    more = ["--samples", "60"]
                code, output = sentinel(*words, *more, as_json=False)
                assert code in (0, 3), output
                printed.append(output)


def _expanded(word):
    (found,) = Path().glob(word) if "*" in word else [word]
    return str(found)


def test_the_quick_start_gives_the_outcomes_that_it_shows(sentinel, cleanup, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shown, printed = zip(*follow_quickstart(sentinel, cleanup), strict=True)
    assert list(map(_OUTCOME.findall, printed)) == list(map(_OUTCOME.findall, shown))
    assert "closed" in _OUTCOME.findall(printed[-1])
