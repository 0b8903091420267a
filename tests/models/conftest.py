import pytest

from provider_client.models import ModelStore
from tests.support import pipelines


@pytest.fixture
def pipe():
    return pipelines.tiny_sd()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The same model as `pipe`. No test changes it."""
    saved = tmp_path_factory.mktemp("model")
    pipelines.tiny_sd().save_pretrained(saved)
    return saved


@pytest.fixture
def restart(world):
    """Makes a store with nothing in memory, as a later command has."""
    return lambda: ModelStore(world.provider.home, world.provider.ledger)


@pytest.fixture
def store(restart):
    return restart()
