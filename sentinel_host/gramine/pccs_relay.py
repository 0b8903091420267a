"""Reaches a PCCS under a certificate that the operator names.

A PCCS from Intel's installer has a self-signed certificate that names no host. The library that
fetches collateral accepts no such certificate, so it talks plain HTTP to this relay on loopback.
"""

import os
import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPSConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from sentinel_core.errors import InputError, TransportError
from sentinel_core.files import read_text

_LOOPBACK = "127.0.0.1"
_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.05


def trusting_only(certificate: Path) -> ssl.SSLContext:
    """TLS settings that accept this certificate, or one that it signed, under any host name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(cadata=read_text(certificate))
    except (ssl.SSLError, ValueError, TypeError):
        raise InputError(f"{certificate} holds no certificate in PEM format") from None
    return context


@contextmanager
def relayed(url: str, context: ssl.SSLContext) -> Iterator[str]:
    """A URL on loopback that stands for `url`. Raises TransportError if `url` was not reached."""
    pccs, failures = urlsplit(url), []

    class Relay(BaseHTTPRequestHandler):
        timeout = _TIMEOUT_SECONDS

        def do_GET(self) -> None:
            try:
                connection = HTTPSConnection(pccs.netloc, timeout=_TIMEOUT_SECONDS, context=context)
                with closing(connection):
                    connection.request("GET", self.path)
                    answer = connection.getresponse()
                    body = answer.read()
            except (OSError, HTTPException) as error:
                failures.append(error)
                self.send_error(HTTPStatus.BAD_GATEWAY)
                return
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() not in ("connection", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments: object, **named: object) -> None:
            """A failure is reported once, as an error."""

    # The library would otherwise ask the host's HTTP proxy for this machine's loopback address.
    direct = os.environ.get("NO_PROXY", os.environ.get("no_proxy", ""))
    if _LOOPBACK not in direct.split(","):
        os.environ["NO_PROXY"] = f"{direct},{_LOOPBACK}".lstrip(",")
    with HTTPServer((_LOOPBACK, 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        try:
            yield f"http://{_LOOPBACK}:{server.server_port}{pccs.path}"
        except ValueError:
            if failures:
                raise TransportError(f"cannot reach the PCCS at {url}: {failures[0]}") from None
            raise
        finally:
            server.shutdown()
