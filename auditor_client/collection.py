"""The auditor's side of collecting reports from the appliance."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sentinel_core.client.network.transport import Conversation, GrpcTransport, Transport, retrying
from sentinel_core.crypto import hpke
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.exchange.handshake import Claim
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.signing import sign
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import InputError, RefusedError, TransportError, VerificationError
from sentinel_core.files import write_atomically
from sentinel_core.v1 import enclave_pb2 as wire

logger = logging.getLogger("auditor_client")
# The others' reports should not wait for a replica that stays down.
_ATTEMPTS_PER_REPLICA = 2


@dataclass(frozen=True)
class Collected:
    """Why each report that stays behind was rejected, and why each replica gave nothing."""

    rejected: list[str]
    unreachable: list[str]


@dataclass(frozen=True)
class Collector:
    """Fetches an auditor's parcels, and gives each report to `store`.

    A parcel that is rejected stays on the appliance, unless there is a folder to `set_aside` in.
    """

    identity: Identity
    store: Callable[[Bundle], None]
    set_aside: Path | None = None

    def everywhere(self, transport: Transport) -> Collected:
        """A report waits on the replica that made it, so each is asked. Not all may fail."""
        replicas = retrying(transport.replicas) if isinstance(transport, GrpcTransport) else {}
        if not replicas:
            return Collected(retrying(partial(self.collect, transport)), [])
        collected = Collected([], [])
        for name, replica in replicas.items():
            try:
                rejected = retrying(partial(self.collect, replica), _ATTEMPTS_PER_REPLICA)
                collected.rejected.extend(rejected)
            except (TransportError, RefusedError) as error:
                collected.unreachable.append(f"replica {name} may hold further reports: {error}")
                if len(collected.unreachable) == len(replicas):
                    raise
        return collected

    def collect(self, transport: Transport) -> list[str]:
        """From one enclave. Returns why each report that stays there was rejected."""
        key = self.identity.delivery_key
        stored: list[str] = []
        rejected = []
        with closing(Conversation(transport.collect)) as conversation:
            nonce = conversation.receive("nonce").nonce

            def send_claim() -> None:
                claim = sign(Claim(nonce=nonce, stored=tuple(stored)), self.identity.signing_key)
                conversation.send([wire.CollectRequest(signed_claim=encode(claim))])

            send_claim()
            while (reply := conversation.receive("parcel", "end")).HasField("parcel"):
                # Named by content: under a name from the wire, another report could be dropped.
                name, content = sha256(reply.parcel), reply.parcel
                try:
                    damaged = "it is damaged, or encrypted to another key"
                    content = key.unwrap(content, hpke.DELIVERY, damaged)
                    self.store(Bundle.parse(content, "it"))
                except (VerificationError, InputError) as error:
                    if self.set_aside is None:
                        rejected.append(f"parcel {name[:16]}: {error}")
                        continue
                    write_atomically(self.set_aside / name, [content])
                    logger.warning("set aside as %s: %s", self.set_aside / name, error)
                stored.append(name)
            # Only what is safely in the home is dropped from the appliance.
            send_claim()
            conversation.receive("end")
            conversation.hang_up()
        return rejected
