"""What the enclave accepts as a model, from a provider who may send anything."""

import io
import pickle

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from inspection_enclave.model.receiving import receive_model
from inspection_enclave.model.shipment import Network, Shipment, Withheld, as_blob
from provider_client.diffusion import shipping
from provider_client.diffusion.shipping import SerialisedModel
from sentinel_core.client.scan_references import ReferenceFile
from sentinel_core.crypto.cipher import Reader, framed
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.weights.scan import Classifier, Reference, Spread
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import ConsentError, InputError, RefusedError, VerificationError
from sentinel_core.limits import LIMITS
from sentinel_core.v1.inspection_pb2 import Blob
from sentinel_diffusion.contents import config_of, digest_of, network_digest, tensors_of
from sentinel_diffusion.digest import Snapshot, components_digest, model_digest
from sentinel_diffusion.identity.adapter import Adapter
from tests.models.samples import write_lora
from tests.support import pipelines
from tests.support.inspection import InspectionWorld


def received(parts, digest="0" * 64):
    return receive_model(Reader(map(bytes, parts)), digest, LIMITS.weights_bytes)


def crafted(module, shard=None, **changes):
    """One network, under a digest that fits whatever is claimed of it."""
    tensors = tensors_of(module)
    size = sum(each.nbytes for each in tensors.values())
    config = config_of(module) | changes.pop("config", {})
    network = Network(kind=type(module).__name__, config=config, tensor_bytes=size, shards=1)
    shipment = Shipment(components={"unet": replace(network, **changes)})
    parts = [*as_blob(encode(shipment)), *as_blob(shard or safetensors.torch.save(tensors))]
    return received(parts, digest_of({"unet": network_digest(config, [], tensors)}))


@pytest.fixture(scope="module")
def unet():
    return pipelines.tiny_ddpm().unet


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_in_many_shards_arrives_whole(monkeypatch, dtype):
    monkeypatch.setattr(shipping, "_SHARD_BYTES", 4096)
    pipe = pipelines.tiny_flux().to(dtype)
    model = received(SerialisedModel(pipe.components).plaintext(), model_digest(pipe))
    for name in ("transformer", "vae", "text_encoder", "text_encoder_2"):
        torch.testing.assert_close(
            tensors_of(model.components[name]), tensors_of(getattr(pipe, name)), rtol=0, atol=0
        )
    text, call = "A Boot, \N{ZERO WIDTH SPACE}é!", {"padding": "max_length", "truncation": True}
    ours, theirs = model.components["tokenizer"], pipe.tokenizer
    assert ours(text, **call).input_ids == theirs(text, **call).input_ids


def test_other_weights_or_a_shorter_tokenizer_are_not_the_model():
    pipe = pipelines.tiny_sd()
    digest = model_digest(pipe)
    pipe.tokenizer.model_max_length -= 1
    with pytest.raises(VerificationError, match="not those of model"):
        received(SerialisedModel(pipe.components).plaintext(), digest)
    pipe.tokenizer.model_max_length += 1
    pipe.unet.conv_in.bias.data[-1] += 1e-6
    with pytest.raises(VerificationError, match="not those of model"):
        received(SerialisedModel(pipe.components).plaintext(), digest)


def test_only_what_bears_on_no_prediction_can_be_withheld(unet):
    components = {"unet": unet, "safety_checker": torch.nn.Linear(2, 2)}
    model = received(SerialisedModel(components).plaintext(), components_digest(components))
    assert list(model.components) == ["unet"]
    with pytest.raises(InputError, match="needs the model's unet"):
        received(as_blob(encode(Shipment(components={"unet": Withheld(digest="0" * 64)}))))


def test_a_pickle_is_never_loaded(unet):
    saved = io.BytesIO()
    torch.save(unet.state_dict(), saved)
    for data in (saved.getvalue(), pickle.dumps({})):
        with pytest.raises(InputError, match="not safetensors"):
            crafted(unet, data)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": "DiffusionPipeline"}, "cannot be inspected"),
        ({"kind": "os.system"}, "cannot be inspected"),
        ({"tensor_bytes": LIMITS.weights_bytes + 1}, "has room for"),
        ({"tensor_bytes": 8}, "larger than its description"),
        ({"config": {"block_out_channels": [2**19, 2**19]}}, "do not fit its config"),
        ({"config": {"down_block_types": ["x", "y"]}}, "cannot be built: ValueError"),
    ],
)
def test_a_false_description_is_refused_before_it_costs_memory(unet, changes, cause):
    with pytest.raises(InputError, match=cause):
        crafted(unet, **changes)


def test_a_config_cannot_ask_for_endless_layers(unet, monkeypatch):
    monkeypatch.setattr("inspection_enclave.model.building._MAX_LAYERS", 500)
    with pytest.raises(InputError, match="more than 500 layers"):
        crafted(unet, config={"layers_per_block": 10**5})
    with pytest.raises(InputError, match="a number above"):
        crafted(unet, config={"layers_per_block": 10**9})


def test_a_huge_description_is_refused_unread():
    with pytest.raises(InputError, match="over its limit"):
        received([framed(Blob(size=2**60))])


def test_a_config_cannot_name_code():
    remote = {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "someone--x.Y"}}
    config = crafted(pipelines.clip(), config=remote).components["unet"].config
    assert config._attn_implementation == "sdpa"
    assert not hasattr(config, "auto_map")


@pytest.fixture
def world(tmp_path):
    world = InspectionWorld(tmp_path)
    world.model = pipelines.tiny_ddpm()
    world.provider.describe(world.model, num_inference_steps=4)
    return world


def test_no_weight_leaves_without_the_providers_explicit_consent(world):
    world.edit_policy("provider", '"inspect",', "")
    with pytest.raises(ConsentError, match='add "inspect"'):
        world.provider.run(world.auditor.request_inspection(world.offer).path, world.model)
    assert world.inspection_wire.sent == []


def test_a_reference_of_the_auditors_own_making_needs_the_providers_consent(world, tmp_path):
    harsh = Spread(mean=-1.0, deviation=0.0)
    reference = Reference(
        architecture="0" * 64,
        measured_on="nothing",
        method="default",
        benign_models=50,
        kl_mean=harsh,
        kl_variance=harsh,
        classifier=Classifier(
            kl_mean_weight=0.0, kl_variance_weight=0.0, bias=1.0, backdoored_models=1
        ),
    )
    (tmp_path / "own.json").write_bytes(encode(ReferenceFile(version=1, references=(reference,))))
    issued = world.auditor.request_inspection(world.offer, reference=tmp_path / "own.json")
    with pytest.raises(ConsentError, match=sha256(encode(reference))):
        world.provider.run(issued.path, world.model)


def test_each_enclave_refuses_the_others_work_before_any_data(world):
    inspection = world.auditor.request_inspection(world.offer)
    calibration = world.auditor.request_calibration(world.offer, samples=50)
    world.connect(world.inspection_wire, world.wire)
    for issued, cause in [(inspection, "is the log enclave"), (calibration, "is the inspection")]:
        with pytest.raises(RefusedError, match=cause):
            world.provider.run(issued.path, world.model)
    assert not any(frame.chunk for frame in world.wire.sent + world.inspection_wire.sent)


@pytest.fixture
def adapted(tmp_path):
    pipe = pipelines.tiny_sd()
    write_lora(pipe, tmp_path / "lora.safetensors")
    pipe.load_lora_weights(tmp_path / "lora.safetensors")
    return pipe


def test_a_lora_arrives_beside_its_base_unless_it_is_fused(adapted):
    adapted.vae.fuse_qkv_projections()
    model = received(SerialisedModel(adapted.components).plaintext(), model_digest(adapted))
    assert components_digest(model.components) == model_digest(adapted)
    adapted.fuse_lora()
    with pytest.raises(InputError, match="unfuse it"):
        SerialisedModel(adapted.components)


@pytest.mark.parametrize(
    ("key", "shape", "cause"),
    [("unet/spare", (1,), "fit no layer"), ("unet/x.lora_A.weight", (10**9, 0), "rank above")],
)
def test_a_lora_holds_nothing_but_its_layers(adapted, key, shape, cause):
    snapshot, packed = Snapshot(adapted.components), SerialisedModel(adapted.components)
    (lora,) = snapshot.loras
    packed._adapters = [Adapter(lora.description, {**lora.tensors, key: torch.zeros(shape)})]
    digest = ModelParts(snapshot.parts.base, (packed._adapters[0].digest,)).digest
    with pytest.raises(InputError, match=cause):
        received(packed.plaintext(), digest)
