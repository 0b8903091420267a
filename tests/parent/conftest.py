import pytest

from sentinel_testbed import shipped
from sentinel_testbed.pipelines import load_pipeline
from tests.parent.probing import probe_of


@pytest.fixture(scope="package")
def probe():
    """The shipped backdoored model against the shipped clean one."""
    pair = map(load_pipeline, (shipped.BACKDOORED_MODEL, shipped.CLEAN_MODEL))
    return probe_of(*pair, side=32)
