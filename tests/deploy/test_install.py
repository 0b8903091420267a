"""scripts/install, with a stand-in for Python and pip that installs nothing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch's builds differ on Linux")

# Its file name says what is wrong with it. $CPU_BUILD_AT says which index has torch for CPUs.
PYTHON = r"""#!/bin/bash
me=$(readlink -f "$0")
case "$*" in
  -c*) [[ $me != *old ]] ;;
  "-m venv .venv")
    mkdir -p .venv/bin && touch .venv/pyvenv.cfg && ln -s "$me" .venv/bin/python
    [[ $me != *without-venv ]] ;;
  "-m pip install"*)
    echo "$*" >>installs
    case "$*" in
      *--index-url*) [[ $CPU_BUILD_AT == pytorch ]] ;;
      *+cpu) [[ $CPU_BUILD_AT == index ]] ;;
    esac ;;
esac
"""


@pytest.fixture
def install(tmp_path):
    (tmp_path / "scripts").mkdir()
    for name in ("scripts/install", "constraints.txt", "pyproject.toml"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path / name)
    for name in ("good", "old", "without-venv"):
        (tmp_path / name).write_text(PYTHON)
        (tmp_path / name).chmod(0o755)

    def install(python="good", extras="provider", **variables):
        (tmp_path / "installs").write_text("")
        ended = subprocess.run(
            [tmp_path / "scripts/install", extras],
            env={"PATH": os.environ["PATH"], "PYTHON": str(tmp_path / python)} | variables,
            capture_output=True,
            text=True,
        )
        return ended.returncode, ended.stderr, (tmp_path / "installs").read_text().splitlines()

    return install


@pytest.mark.parametrize(("python", "cause"), [("old", "3.11"), ("without-venv", "python3-venv")])
def test_a_wrong_python_is_named_and_leaves_no_venv(install, tmp_path, python, cause):
    code, said, _ = install(python)
    assert (code, cause in said, (tmp_path / ".venv").exists()) == (1, True, False)


def test_a_venv_of_an_old_python_is_replaced_and_a_good_one_is_kept(install, tmp_path):
    subprocess.run([tmp_path / "old", "-m", "venv", ".venv"], cwd=tmp_path, check=True)
    assert install()[0] == 0
    assert (tmp_path / ".venv/bin/python").resolve().name == "good"
    assert install("old") == (0, "", [])


def test_a_folder_that_is_no_venv_is_not_deleted(install, tmp_path):
    (tmp_path / ".venv/mine").mkdir(parents=True)
    assert (install()[0], (tmp_path / ".venv/mine").exists()) == (1, True)


@pytest.mark.parametrize(("where", "tries"), [("index", 1), ("pytorch", 2), ("nowhere", 2)])
def test_torch_for_gpus_comes_only_as_a_last_resort_and_with_a_warning(install, where, tries):
    code, said, installs = install(CPU_BUILD_AT=where)
    assert [each.endswith("+cpu") for each in installs] == [True] * tries + [False]
    assert (code, "3 GB" in said) == (0, where == "nowhere")
    assert "--quiet" not in installs[-1]


@pytest.mark.parametrize("asked", [{"TORCH": "cuda"}, {"extras": "gramine"}])
def test_the_cpu_build_is_left_out_where_it_is_not_wanted(install, asked):
    code, _, installs = install(**asked)
    assert (code, len(installs), "+cpu" in installs[0]) == (0, 1, False)
