"""Which of the project's files enter each enclave. Both parties have to trust all of them."""

from pathlib import Path, PurePath

import pytest

from sentinel_host.own_code import SOURCE, own_code

IN_BOTH = {
    "enclave",
    "enclave/runtime",
    "sentinel_core",
    "sentinel_core/crypto",
    "sentinel_core/documents",
    "sentinel_core/documents/exchange",
    "sentinel_core/documents/weights",
    "sentinel_core/logs",
    "sentinel_core/v1",
}
# Each with all the folders below it.
LOG_ONLY = {"enclave/audit", "enclave/detectors", "sentinel_core/text"}
INSPECTION_ONLY = {"inspection_enclave", "sentinel_diffusion"}


@pytest.mark.parametrize(("inspection", "own"), [(False, LOG_ONLY), (True, INSPECTION_ONLY)])
def test_an_enclave_holds_these_folders_and_no_other(inspection, own):
    def folder(place):
        return next((each for each in own if place.is_relative_to(each)), str(place.parent))

    assert set(map(folder, own_code(inspection=inspection).files)) == IN_BOTH | own


@pytest.mark.parametrize("name", ["log", "inspection"])
def test_no_file_enters_an_enclave_unless_it_is_listed(name):
    """If one must, add it to the list. `sentinel enclave code --files` prints the present ones."""
    listed = Path(__file__).with_name(f"{name}_enclave_files.txt").read_text().split()
    assert own_code(inspection=name == "inspection").lines().keys() == set(listed)


def test_the_command_counts_each_enclaves_lines(sentinel):
    code, counted = sentinel("enclave", "code")
    server = len((SOURCE / "enclave" / "server.py").read_text().splitlines())
    for name, inspection in (("log", False), ("inspection", True)):
        files = counted[name]["files"]
        assert set(map(PurePath, files)) == own_code(inspection=inspection).files.keys()
        assert (files["enclave/server.py"], counted[name]["lines"]) == (server, sum(files.values()))
    assert code == 0
