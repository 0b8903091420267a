"""A client's TLS files, checked here since gRPC reports any fault as a failed connection."""

import ssl
from pathlib import Path

import grpc

from sentinel_core.errors import InputError
from sentinel_core.files import read_text
from sentinel_core.verify.policy import Tls


def channel_credentials(tls: Tls, home: Path) -> grpc.ChannelCredentials:
    """gRPC's credentials from a policy's TLS files, whose paths are relative to `home`."""
    ca, certificate, key = (
        None if name is None else read_text(home / name).encode()
        for name in (tls.ca, tls.certificate, tls.key)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.ca is not None:
        try:
            context.load_verify_locations(home / tls.ca)
        except ssl.SSLError:
            raise InputError(f"{home / tls.ca} holds no certificate in PEM format") from None
    if tls.certificate is not None and tls.key is not None:
        pair = home / tls.certificate, home / tls.key

        def no_password() -> str:
            raise InputError(f"the TLS key {pair[1]} has a passphrase, which gRPC cannot ask for")

        try:
            context.load_cert_chain(*pair, password=no_password)
        except ssl.SSLError:
            raise InputError(
                f"{pair[0]} and {pair[1]} are not a certificate and its key in PEM format"
            ) from None
    return grpc.ssl_channel_credentials(ca, key, certificate)
