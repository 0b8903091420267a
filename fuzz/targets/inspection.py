"""What the inspection enclave reads. Each model's digest matches, as a hostile provider's would."""

import logging
from unittest.mock import patch

import diffusers
import safetensors.torch
import torch
import transformers
from msgspec.structs import replace

from fuzz.targets import Target
from fuzz.targets.rig import PROMPT, SALT, Rig, preamble
from inspection_enclave.model import receiving
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer, Withheld, as_blob
from inspection_enclave.replay.replaying import Replay
from sentinel_core.crypto.cipher import Reader, framed
from sentinel_core.documents.inspection import ReplayOrder
from sentinel_core.documents.report import result_digest
from sentinel_core.encoding import encode
from sentinel_core.limits import MIB
from sentinel_core.v1.inspection_pb2 import Resent
from tests.support.reports import MODEL

_VOCABULARY = {
    "type": "BPE",
    "vocab": {"a": 0, "b": 1, "ab": 2, "?": 3},
    "merges": [["a", "b"]],
    "continuing_subword_prefix": "",
}
_TOKENIZER = Tokenizer(
    description={
        "backend": {"version": "1.0", "model": _VOCABULARY},
        "model_max_length": 8,
        "pad_token": "?",
        "padding_side": "right",
        "truncation_side": "right",
    }
)


def _receive(description, shard):
    """Building a network is the libraries' work, and takes a hundred times as long as the rest."""
    reader = Reader([*as_blob(description), *as_blob(shard)])
    digest_of = receiving.digest_of
    with (
        patch.object(receiving, "digest_of", lambda value: digest_of(value) and MODEL),
        patch.object(receiving, "build_network", lambda network, tensors: None),
    ):
        return receiving.receive_model(reader, MODEL, MIB)


def _model():
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity(logging.CRITICAL)
    tensors = {"weight": torch.ones(2, 2), "steps": torch.zeros((), dtype=torch.int64)}
    network = Network(kind="UNet2DModel", config={"sample_size": 8}, tensor_bytes=24, shards=1)
    return network, safetensors.torch.save(tensors)


def model_description(folder):
    network, shard = _model()
    parts = {"unet": network, "tokenizer": _TOKENIZER, "safety_checker": Withheld(digest=MODEL)}
    return Target(lambda data: _receive(data, shard), [encode(Shipment(components=parts))], "json")


def model_shard(folder):
    network, shard = _model()
    description = encode(Shipment(components={"unet": network}))
    return Target(lambda data: _receive(description, data), [shard], "safetensors")


def replay_stream(folder):
    """The audit's logs were imported, so that all is read and checked but no model runs."""
    rig = Rig(folder)
    target = rig.targets[1]
    session = rig.session(rig.notary.traffic(targets=(target,)))
    audit = rig.answer(session, preamble(2) + rig.sample(target, prompt=PROMPT) * 2).result
    named = {"request_digest": session.signed_request.digest, "result_digest": result_digest(audit)}
    request = rig.notary.inspection()
    order = replace(request.inspection, replay=ReplayOrder(samples=2, steps=2, **named))
    model = receiving.ReceivedModel(Shipment(components={}), {})
    pinned = b"".join([*as_blob(encode(session.signed_request)), *as_blob(encode(audit))])
    (prediction,) = rig.log(target).tensors()
    logs = framed(Resent(prompt=PROMPT, salt=SALT)) + bytes(prediction) * 2 + framed(Resent())

    def parse(data):
        """Any change to the audit is refused at once, so a first byte of 0 leaves it as it is."""
        reader = Reader([data[1:]] if any(data[:1]) else [pinned, data[1:]])
        Replay(request, order, model, reader).run()
        reader.finish()

    return Target(parse, [b"\0" + logs, b"\1" + pinned + logs])
