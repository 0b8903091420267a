"""What reaches the relay, and through it a reader. Inputs get an admitted party's signature."""

from fuzz.targets import Target
from sentinel_core.documents.exchange.relay import Fetching, Letter, Notice, Posting
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.signing import sign
from sentinel_core.encoding import decode, encode, sha256
from sentinel_core.v1 import relay_pb2 as wire
from sentinel_host.relay import Relay

_PARTY = Identity(role="provider", name="The provider", secret=bytes(32))
_LETTER = b"a letter"


def relay_call(folder):
    key = _PARTY.card.key
    relay = Relay(folder, lambda: [key])

    def parse(data):
        if b'"stored"' in data:
            signed = encode(sign(decode(data, Fetching, "it"), _PARTY.signing_key))
            return relay.fetch(wire.FetchRequest(signed_fetching=signed))
        signed = encode(sign(decode(data, Posting, "it"), _PARTY.signing_key))
        return relay.post(wire.PostRequest(signed_posting=signed, letter=_LETTER))

    seeds = [
        Posting(reader=key, slot=key, letter_digest=sha256(_LETTER)),
        Fetching(stored=(sha256(_LETTER),)),
    ]
    return Target(parse, list(map(encode, seeds)), "json")


def letter(folder):
    key = _PARTY.card.key
    seed = Letter("notice", sign(Notice(request_digest=key, why="No."), _PARTY.signing_key))
    return Target(
        lambda data: decode(data, Letter, "it").document.verify(Notice, [key]),
        [encode(seed)],
        "json",
    )
