"""Live servers, and SDK clients of them, that the tests of the routes share."""

import pytest

from tests.support.chats import anthropic_client, openai_client
from tests.support.models import CHAT_TEMPLATE
from tests.support.scoring_runner import ScoringRunner
from tests.support.server import LiveServer

# As in Qwen3: an empty thought in the prompt turns thinking off, and earlier thoughts are rendered again.
THINKING_TEMPLATE = CHAT_TEMPLATE.replace(
    "message['content']",
    "('<think>' + message['reasoning_content'] + '</think>' if message['reasoning_content'] else '')"
    " + message['content']",
).replace("{% endif %}", "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}")


def _fresh(server):
    """Each test starts with an empty cache, and must leave nothing running and no slot astray."""
    if server.runner:
        server.runner.step_s, server.runner.error = 0.0, None
        server.say("Hello world!")
    yield server
    server.check_idle()
    server.run(server.service.flush())


@pytest.fixture(scope="session")
def _scripted(tiny_model):
    # A prewarm changes the cache after its request has ended, and so would race with whatever a test does next.
    flags = {"served_model_name": "tiny", "min_cacheable_tokens": 64, "disable_prewarm": True}
    with LiveServer(ScoringRunner(), model=tiny_model, **flags) as server:
        yield server


@pytest.fixture(scope="session")
def _thinking(tiny_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "thinking.jinja"
    template.write_text(THINKING_TEMPLATE)
    with LiveServer(ScoringRunner(), model=tiny_model, chat_template=template, disable_prewarm=True) as server:
        yield server


@pytest.fixture(scope="session")
def _tiny(tiny_model):
    flags = {"max_total_tokens": 2048, "context_length": 1024, "min_cacheable_tokens": 64, "threads": 1}
    with LiveServer(model=tiny_model, **flags) as server:
        yield server


@pytest.fixture
def server(_scripted):
    """Its model says what the test tells it to."""
    yield from _fresh(_scripted)


@pytest.fixture
def thinking_server(_thinking):
    yield from _fresh(_thinking)


@pytest.fixture
def tiny_server(_tiny):
    """It runs the tiny random model, in a process of its own and with a small pool."""
    yield from _fresh(_tiny)


@pytest.fixture(scope="session")
def _sdks(_scripted):
    with anthropic_client(_scripted) as claude, openai_client(_scripted) as gpt:
        yield claude, gpt


@pytest.fixture
def claude(server, _sdks):
    return _sdks[0]


@pytest.fixture
def gpt(server, _sdks):
    return _sdks[1]
