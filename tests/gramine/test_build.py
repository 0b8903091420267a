"""What goes into a build, as far as that shows without Gramine."""

import subprocess
import sys
from pathlib import Path, PurePath

import pytest

from sentinel_core.errors import InputError
from sentinel_host.gramine import contents
from sentinel_host.gramine.root import system_libraries


@pytest.fixture(scope="module")
def found():
    return contents.find_contents()


@pytest.fixture
def source(tmp_path):
    def write(files):
        for name, text in {"enclave/__init__.py": "", **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def test_the_enclave_gets_its_imports_and_no_more(found):
    assert {"numpy", "grpcio", "protobuf", "cffi"} <= found.versions.keys()
    assert not {"torch", "typer", "rich", "dcap-qvl", "grpcio-tools"} & found.versions.keys()
    assert PurePath("sentinel_core/v1/enclave_pb2.py") in found.own_modules
    assert PurePath("sentinel_core/verify/quotes.py") not in found.own_modules
    assert not any("tests" in place.parts for place in found.packages)


def test_the_chosen_files_suffice_to_import_the_enclave(found, tmp_path):
    files = found.standard_modules | found.standard_extensions | found.packages | found.own_modules
    for place, file in files.items():
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / place).symlink_to(file)
    script = f"import sys; sys.path[:] = [{str(tmp_path)!r}]; import enclave.__main__"
    ended = subprocess.run([sys.executable, "-I", "-S", "-B", "-c", script], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_late_and_relative_imports_are_followed(source):
    folder = source(
        {
            "enclave/__main__.py": "def later():\n    from . import near",
            "enclave/near.py": "import numpy.fft",
            "enclave/unused.py": "import torch",
        }
    )
    found = contents.find_contents(source=folder)
    assert {place.stem for place in found.own_modules} == {"__init__", "__main__", "near"}
    assert list(found.versions) == ["numpy"]


@pytest.mark.parametrize("module", ["torch", "provider_client", "sqlite3"])
def test_an_import_that_the_enclave_would_lack_stops_the_build(source, module):
    folder = source({"enclave/__main__.py": f"def later():\n    import {module}"})
    with pytest.raises(InputError, match=f"imports {module}, which"):
        contents.find_contents(source=folder)


def test_gramines_glibc_takes_the_place_of_the_hosts(tmp_path):
    (tmp_path / "libc.so.6").touch()
    libraries = system_libraries([Path(sys.executable).resolve()], tmp_path)
    assert libraries.pop(Path("libc.so.6")) == tmp_path / "libc.so.6"
    assert any(name.name.startswith("ld-linux") for name in libraries)
    assert all(path.is_file() for path in libraries.values())


def test_build_names_what_it_lacks_and_leaves_nothing(sentinel, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def refusal(*options):
        return sentinel("enclave", "build", "--out", tmp_path / "out", *options)[1]["message"]

    assert "Install Gramine 1.9" in refusal()
    assert "gramine-sgx-gen-private-key" in refusal("--key", tmp_path / "absent.pem")
    assert "leave out the key" in refusal("--key", "any.pem", "--runtime", "gramine-direct")
    assert not any(tmp_path.iterdir())
    (tmp_path / "out" / "kept").mkdir(parents=True)
    assert "not an empty folder" in refusal()
