"""Gramine's signer, which is also what computes MRENCLAVE."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from sentinel_core.files import write_atomically
from sentinel_host.gramine.tools import gramine_tool, run


def sign_manifest(manifest: Path, key: Path, out: Path) -> str:
    """Writes the two files that gramine-sgx loads into `out`, and returns MRENCLAVE."""
    signature = out.absolute() / f"{manifest.stem}.sig"
    run(
        *(gramine_tool("gramine-sgx-sign"), "--quiet", "--key", key.absolute()),
        *("--manifest", manifest.name, "--sigfile", signature),
        *("--output", out.absolute() / f"{manifest.name}.sgx"),
        folder=manifest.parent,
    )
    view = run(gramine_tool("gramine-sgx-sigstruct-view"), "--output-format=json", signature)
    return str(json.loads(view)["mr_enclave"])


def compute_mrenclave(manifest: Path) -> str:
    """A manifest's MRENCLAVE. It does not depend on the key, so any will do."""
    with TemporaryDirectory() as scratch:
        return sign_manifest(manifest, throwaway_key(Path(scratch)), Path(scratch))


def throwaway_key(folder: Path) -> Path:
    """Writes a new signing key into the folder."""
    # SGX takes no other size or exponent.
    pem = rsa.generate_private_key(public_exponent=3, key_size=3072).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path = folder / "throwaway.pem"
    write_atomically(path, [pem], private=True, durable=False)
    return path
