import socket

import pytest

from sentinel_core.client.network.transport import NetworkError, retrying
from sentinel_core.errors import InputError, RefusedError, TransportError
from sentinel_core.limits import LIMITS
from sentinel_core.verify.policy import Policy
from tests.support.proxy import Authority

AUTHORITY = Authority("operator")


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr("tenacity.nap.time.sleep", waits.append)
    return waits


def failing(*errors):
    pending = list(errors)

    def operation():
        if pending:
            raise pending.pop(0)
        return "done"

    return operation


def test_an_enclave_that_has_answered_gets_time_to_restart(waits):
    cut, down = NetworkError("cut", "", reached=True), NetworkError("down", "", reached=False)
    assert retrying(failing(cut, *[down] * (LIMITS.attempts - 2))) == "done"
    assert waits[0] < 1
    assert sum(waits) > 60
    with pytest.raises(TransportError, match="cut"):
        retrying(failing(*[cut] * LIMITS.attempts))


def test_a_refusal_is_never_retried(waits):
    with pytest.raises(RefusedError):
        retrying(failing(RefusedError("no")))
    assert not waits


def test_a_wrong_address_fails_soon_and_says_where(world, waits):
    request = world.calibration()
    # Bound, so that it is ours, but not listening.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        world.connect(address := f"127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(TransportError, match=f"cannot reach the enclave at {address}"):
            world.provider.submit(request)
    assert 0 < sum(waits) <= 1


@pytest.fixture
def init(world, sentinel):
    home = world.auditor.home
    (home / "ca.pem").write_bytes(AUTHORITY.certificate)
    (home / "client.pem").write_bytes(AUTHORITY.issue("auditor"))
    (home / "other.pem").write_bytes(AUTHORITY.issue("other"))
    card = world.provider.home / "provider.card"

    def run(**files):
        options = [f"--tls-{name}={home / file}" for name, file in files.items()]
        return sentinel(
            "policy", "init", card, "--simulated", "--overwrite", "--home", home, *options
        )

    return run


def test_tls_files_move_with_the_home(world, init):
    assert init(ca="ca.pem", certificate="client.pem")[0] == 0
    tls = Policy.load(world.policy_file("auditor")).tls
    assert (tls.ca, tls.certificate, tls.key) == ("ca.pem", "client.pem", "client.pem")
    with pytest.raises(InputError, match="given together"):
        world.edit_policy("auditor", 'key = "client.pem"', "")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"ca": "absent.pem"}, "absent.pem: No such file"),
        ({"ca": "auditor.card"}, "holds no certificate"),
        ({"certificate": "ca.pem"}, "not a certificate and its key"),
        ({"certificate": "client.pem", "key": "other.pem"}, "not a certificate and its key"),
        ({"key": "client.pem"}, "needs --tls-certificate"),
    ],
)
def test_a_wrong_tls_file_is_named(init, files, cause):
    code, fields = init(**files)
    assert code
    assert cause in fields["message"]
