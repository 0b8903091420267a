"""What the inspection enclave reads. Each model's digest matches, as a hostile provider's would."""

import logging
from unittest.mock import patch

import diffusers
import safetensors.torch
import torch
import transformers
from msgspec.structs import replace
from peft import LoraConfig

from fuzz.targets import Target
from fuzz.targets.rig import PROMPT, SALT, Rig, preamble
from inspection_enclave.model import receiving
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer, Withheld, as_blob
from inspection_enclave.replay.intake import receive_replay
from inspection_enclave.replay.replaying import replay
from provider_client.diffusion.shipping import SerialisedModel
from sentinel_core.crypto.cipher import Reader, framed
from sentinel_core.documents.report import result_digest
from sentinel_core.documents.weights.inspection import ReplayOrder
from sentinel_core.encoding import encode
from sentinel_core.limits import MIB
from sentinel_core.v1.inspection_pb2 import Resent
from sentinel_diffusion.digest import components_digest
from sentinel_diffusion.identity.adapter import Adapter
from tests.support import pipelines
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


def adapter(folder):
    """A LoRA or an embedding, up to its place in a text encoder."""
    pipe = pipelines.tiny_sd()
    pipe.text_encoder.add_adapter(LoraConfig(r=1, target_modules=r".*\.0\..*q_proj"))
    pipe.load_textual_inversion({"<cat>": torch.ones(pipe.text_encoder.config.hidden_size)})
    texts = {name: pipe.components[name] for name in ("text_encoder", "tokenizer")}
    packed = SerialisedModel(texts)
    model = receiving.receive_model(Reader(packed.plaintext()), components_digest(texts), 8 * MIB)

    def parse(data):
        receiving.ReceivedModel(model.base, [Adapter.from_bytes(data)], 0).built()

    return Target(parse, [each.to_bytes() for each in model.adapters], "safetensors")


def replay_stream(folder):
    """The logs were imported, so that all is read and checked but no model runs."""
    rig = Rig(folder)
    target, cases = rig.targets[1], []
    model = receiving.ReceivedModel(None, (), 0)
    (prediction,) = rig.log(target).tensors()
    logs = framed(Resent(prompt=PROMPT, salt=SALT)) + bytes(prediction) * 2 + framed(Resent())
    calibration, samples = rig.calibration(target)
    traffic = rig.notary.traffic(targets=(target,))
    for asked, sent in [(traffic, [rig.sample(target, prompt=PROMPT)] * 2), (calibration, samples)]:
        session = rig.session(asked)
        answered = rig.answer(session, b"".join([preamble(len(sent)), *sent]))
        replayed = ReplayOrder(
            request_digest=session.signed_request.digest,
            result_digest=result_digest(answered.result),
            samples=2,
            steps=2,
        )
        documents = (encode(session.signed_request), encode(answered.result), answered.opening)
        cases.append((replayed, b"".join(piece for each in documents for piece in as_blob(each))))
    request = rig.notary.inspection()

    def parse(data):
        """Any change to the documents is refused at once, so a first byte below 2 leaves them."""
        choice = sum(data[:1])
        replayed, pinned = cases[choice % len(cases)]
        order = replace(request.inspection, replay=replayed)
        reader = Reader([pinned, data[1:]] if choice < len(cases) else [data[1:]])
        replay(order, receive_replay(reader, request, order, model, MIB))
        reader.finish()

    return Target(parse, [b"\0" + logs, b"\1" + logs, b"\2" + cases[0][1] + logs])
