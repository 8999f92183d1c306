import pytest

from runtime import Engine
from runtime.core.startup import core_around
from runtime.front.service import Service
from tests.support.server import ScriptedRunner


@pytest.fixture
def start_engine(tiny_model, monkeypatch):
    """Starts an `Engine` around a runner that has no model."""
    start = Service.start
    engines = []

    def start_engine(runner, **flags):
        monkeypatch.setattr(Service, "start", lambda *args, **kwargs: start(*args, **kwargs, core=core_around(runner)))
        engines.append(Engine(model=tiny_model, **flags))
        return engines[-1]

    yield start_engine
    for engine in engines:
        engine.shutdown()


@pytest.fixture
def slow_engine(start_engine):
    """A request on it outlasts any test."""
    runner = ScriptedRunner(capacity=2**18, context_length=2**17)
    runner.step_s = 0.005
    return start_engine(runner)
