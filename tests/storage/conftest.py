"""Real threads and files under the fake runner, which checks every slot that it reads."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from radix.tiers.rate import Rate
from runtime.scheduling.request import SamplingParams
from runtime.storage import folder
from tests.support.engine import running
from tests.support.fake_runner import FakeRunner, expected_output


@pytest.fixture(autouse=True)
def loads_always_pay(monkeypatch):
    """These models compute in no time, so a busy machine would recompute. A virtual clock tests that choice."""
    monkeypatch.setattr(Rate, "add", lambda *_: None)


@pytest.fixture
def files(tmp_path):
    return lambda pattern="*.safetensors": sorted((tmp_path / folder.SUBFOLDER).glob(pattern))


@pytest.fixture
def server(tiny_model, tmp_path):
    @contextmanager
    def start(model=tiny_model, info=None, quotas=None, **flags):
        runner = FakeRunner(step_tokens=32)
        runner.info = replace(runner.info, **info or {})
        with running(model, runner, quotas, **{"cache_dir": str(tmp_path)} | flags) as started:

            def ask(prompt, *args, **kwargs):
                admission, logprobs = inner(prompt, *args, **kwargs)
                assert logprobs == expected_output(prompt, SamplingParams(max_new_tokens=3), 128)[1]
                return admission

            inner, started.ask = started.ask, ask
            started.pool = runner.pool
            yield started
        assert not runner.wrong

    return start
