import pytest

from tests.support.scoring_runner import ScoringRunner
from tests.support.server import LiveServer


@pytest.fixture(scope="session")
def _trusted(tiny_model):
    with LiveServer(ScoringRunner(), model=tiny_model) as server:
        yield server


@pytest.fixture
def server(_trusted):
    """Its model repeats one token. A test must leave nothing running and no slot astray."""
    yield _trusted
    _trusted.check_idle()
