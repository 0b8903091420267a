"""Stands in for an SGX host: its /dev/attestation, its gramine-sgx and its PCCS."""

import json
import os
import ssl
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import quote as percent_encoded
from urllib.parse import urlsplit

from sentinel_host.gramine.image import MANIFEST, SIGNATURE, Image
from sentinel_host.gramine.template import BuildSettings, render_manifest
from tests.support.sgx_quotes import MEASUREMENT

_LAUNCHER = """#!{python} -P
import pathlib, sys, tomllib
from enclave.audit.handler import AuditHandler
from enclave.runtime import gramine, main

gramine.DEVICE, gramine.STATE = pathlib.Path({device!r}), pathlib.Path("state")
command = tomllib.loads(pathlib.Path(sys.argv[1] + ".manifest").read_text())["loader"]["argv"]
sys.exit(main.serve_host(command[command.index("enclave") + 1 :], AuditHandler))
"""


class Device:
    """Real files. `quote` is a pipe, so that it too is made from the report data when opened."""

    def __init__(self, folder, make_quote):
        self.folder, self.make_quote = folder, make_quote
        (folder / "keys").mkdir(parents=True)
        (folder / "attestation_type").write_text("dcap")
        self.load_enclave(MEASUREMENT)
        self._pipe, self._closed = folder / "quote", False
        os.mkfifo(self._pipe)
        self._thread = threading.Thread(target=self._answer, daemon=True)
        self._thread.start()

    def load_enclave(self, measurement):
        self.measurement = measurement
        (self.folder / "my_target_info").write_bytes(bytes.fromhex(measurement).ljust(512, b"\0"))
        (self.folder / "keys" / "_sgx_mrenclave").write_bytes(measurement[:16].encode())

    def close(self):
        self._closed = True
        with os.fdopen(os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK)):
            self._thread.join()

    def _answer(self):
        while True:
            with self._pipe.open("wb") as reader:
                if self._closed:
                    return
                # A new pipe, or the next answer could join this one before its reader saw the end.
                os.mkfifo(self.folder / "next")
                (self.folder / "next").replace(self._pipe)
                report_data = (self.folder / "user_report_data").read_bytes()
                reader.write(self.make_quote(report_data, measurement=self.measurement))


def install_sgx_build(folder, device, monkeypatch):
    """A build with the real manifest, and a gramine-sgx that runs its command as a process."""
    folder.mkdir()
    settings = BuildSettings(runtime="gramine-sgx", version=1, memory_gib=4)
    (folder / MANIFEST).write_text(render_manifest(settings))
    (folder / SIGNATURE).touch()
    launcher = folder / "gramine-sgx"
    launcher.write_text(_LAUNCHER.format(python=sys.executable, device=str(device.folder)))
    launcher.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return Image.load(folder)


@contextmanager
def pccs(collateral, certificate=None):
    """Serves this collateral on the loopback address, and gives its URL. TLS needs a PEM file."""

    def signed(name, key):
        signature = collateral[f"{name}_signature"]
        return json.dumps({key: json.loads(collateral[name]), "signature": signature}).encode()

    bodies = {
        "pckcrl": bytes.fromhex(collateral["pck_crl"]),
        "rootcacrl": collateral["root_ca_crl"].encode(),
        "tcb": signed("tcb_info", "tcbInfo"),
        "qe/identity": signed("qe_identity", "enclaveIdentity"),
    }
    chains = {
        "SGX-PCK-CRL-Issuer-Chain": "pck_crl",
        "TCB-Info-Issuer-Chain": "tcb_info",
        "SGX-Enclave-Identity-Issuer-Chain": "qe_identity",
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = bodies.get(urlsplit(self.path).path.removeprefix("/sgx/certification/v4/"))
            self.send_response(200 if body else 404)
            for header, name in chains.items():
                self.send_header(header, percent_encoded(collateral[f"{name}_issuer_chain"]))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
