import inspect

import pytest

from sentinel_core import errors
from sentinel_core.documents.identity import Identity
from sentinel_core.errors import InputError
from sentinel_core.verify.policy import Policy


def test_every_error_derives_from_the_root():
    kinds = [kind for _, kind in inspect.getmembers(errors, inspect.isclass)]
    assert len(kinds) > 1
    assert all(issubclass(kind, errors.SentinelError) for kind in kinds)


def test_a_key_is_private_and_never_overwritten(tmp_path):
    identity, path = Identity.create(tmp_path, "auditor"), tmp_path / "auditor.key"
    assert path.stat().st_mode & 0o777 == 0o600
    assert "secret" not in repr(identity)
    with pytest.raises(InputError, match="exists"):
        Identity.create(tmp_path, "auditor")
    assert Identity.load(tmp_path, "auditor") == identity
    path.chmod(0o644)
    with pytest.raises(InputError, match="chmod 600"):
        Identity.load(tmp_path, "auditor")


def test_a_policy_saved_on_windows_reads_the_same(world):
    path = world.policy_file("provider")
    before = Policy.load(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Policy.load(path) == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("max_samples", "max_sample", "unknown field `max_sample`"),
        ("[simulated]\nmeasurements = []\ninspection_measurements = []", "", "either SGX"),
        ("[simulated]", f'[sgx]\nmeasurements = ["{"a" * 64}"]\n[simulated]', "not both"),
        ("[simulated]", "[sgx]", "measurements"),
        ("policy/2", "policy/3", "format"),
        ("[consent]", "[consent", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_policy_is_never_ignored(world, old, new, cause):
    path = world.policy_file("provider")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        Policy.load(path)
