"""Stock HAProxy with the shipped configuration, on this machine, and certificates for it."""

import ipaddress
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

CONFIGURATION = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
HAPROXY = shutil.which("haproxy", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, name):
        self._key, self._name = ec.generate_private_key(ec.SECP256R1()), _name(name)
        self.certificate = self._sign(self._key, self._name, x509.BasicConstraints(True, 0))

    def issue(self, name):
        """A certificate for the loopback address, and its key, in one PEM file."""
        key = ec.generate_private_key(ec.SECP256R1())
        address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        return self._sign(key, _name(name), address) + _pem(key)

    def as_server(self):
        """Its own certificate, which is self-signed and names no host, and its key."""
        return self.certificate + _pem(self._key)

    def _sign(self, key, name, extension):
        now, day = datetime.now(UTC), timedelta(1)
        builder = x509.CertificateBuilder(
            self._name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        signed = builder.add_extension(extension, critical=True).sign(self._key, hashes.SHA256())
        return signed.public_bytes(PEM)


def _pem(key):
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _name(text):
    return x509.Name.from_rfc4514_string(f"CN={text}")


@contextmanager
def haproxy(folder, authority, a, b, configuration=CONFIGURATION, **variables):
    """Gives the addresses for logs, inspections and letters. All lead to the replicas a and b."""
    folder.mkdir(exist_ok=True)
    (folder / "server.pem").write_bytes(authority.issue("proxy"))
    (folder / "clients.pem").write_bytes(authority.certificate)
    entrances = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in entrances]
    environment = {"SENTINEL_TLS": str(folder)}
    prefixes = ("SENTINEL", "SENTINEL_INSPECTION", "SENTINEL_RELAY")
    for prefix, entrance in zip(prefixes, entrances, strict=True):
        # It inherits sockets that already listen, so there is no race for a port or to connect.
        listen = f"fd@{entrance.fileno()}"
        environment |= {f"{prefix}_LISTEN": listen, f"{prefix}_A": a, f"{prefix}_B": b}
    process = subprocess.Popen(
        [HAPROXY, "-db", "-dW", "-f", configuration],
        env=environment | variables,
        pass_fds=[each.fileno() for each in entrances],
    )
    for entrance in entrances:
        entrance.close()
    try:
        yield addresses
    finally:
        process.kill()
        process.wait()
