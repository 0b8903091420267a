"""The auditor's side of collecting reports from the appliance."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from sentinel_core.client.transport import Conversation, GrpcTransport, Transport, retrying
from sentinel_core.crypto import hpke
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.handshake import Claim
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.signing import sign
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import InputError, RefusedError, TransportError, VerificationError
from sentinel_core.v1 import enclave_pb2 as wire

# The others' reports should not wait for a replica that stays down.
_ATTEMPTS_PER_REPLICA = 2


@dataclass(frozen=True)
class Collected:
    """Why each report that stays behind was rejected, and why each replica gave nothing."""

    rejected: list[str]
    unreachable: list[str]


def delivery_key(identity: Identity) -> hpke.UnwrappingKey:
    return hpke.UnwrappingKey(identity.derive("delivery", hpke.SEED_BYTES))


def collect_everywhere(
    transport: Transport, identity: Identity, store: Callable[[Bundle], None]
) -> Collected:
    """A report waits on the replica that made it, so each is asked. One may fail, but not all."""
    replicas = retrying(transport.replicas) if isinstance(transport, GrpcTransport) else {}
    if not replicas:
        return Collected(retrying(partial(collect, transport, identity, store)), [])
    collected = Collected([], [])
    for name, replica in replicas.items():
        try:
            collected.rejected.extend(
                retrying(partial(collect, replica, identity, store), _ATTEMPTS_PER_REPLICA)
            )
        except (TransportError, RefusedError) as error:
            collected.unreachable.append(f"replica {name} may hold further reports: {error}")
            if len(collected.unreachable) == len(replicas):
                raise
    return collected


def collect(transport: Transport, identity: Identity, store: Callable[[Bundle], None]) -> list[str]:
    """Returns why each report that stays on the appliance was rejected."""
    key = delivery_key(identity)
    stored: list[str] = []
    rejected = []
    with closing(Conversation(transport.collect)) as conversation:
        nonce = conversation.receive("nonce").nonce

        def send_claim() -> None:
            claim = sign(Claim(nonce=nonce, stored=tuple(stored)), identity.signing_key)
            conversation.send([wire.CollectRequest(signed_claim=encode(claim))])

        send_claim()
        while (reply := conversation.receive("parcel", "end")).HasField("parcel"):
            # Named here, by content: under a name from the wire, another report could be dropped.
            name = sha256(reply.parcel)
            try:
                damaged = "it is damaged, or encrypted to another key"
                store(Bundle.parse(key.unwrap(reply.parcel, hpke.DELIVERY, damaged), "it"))
                stored.append(name)
            except (VerificationError, InputError) as error:
                rejected.append(f"parcel {name[:16]}: {error}")
        # Only what is safely in the ledger is dropped from the appliance.
        send_claim()
        conversation.receive("end")
        conversation.hang_up()
    return rejected
