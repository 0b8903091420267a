import pytest

from provider_client.diffusion.encoder import PromptEncoder
from sentinel_core.documents.detectors import DEFAULT_ENCODER_DIGEST
from sentinel_core.errors import InputError


def test_the_stock_encoder_has_the_digest_that_auditors_know():
    try:
        encoder = PromptEncoder()
    except InputError:
        pytest.skip("the model hub cannot be reached")
    assert encoder.digest == DEFAULT_ENCODER_DIGEST
