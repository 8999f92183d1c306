"""No field of an SDK is silently ignored. When a new release of one fails here, decide what its new fields do."""

import pytest
from openai.types import completion_create_params

from tests.support.sdk_fields import Api

COMPLETIONS = Api(
    route="/v1/completions",
    types=[completion_create_params.CompletionCreateParamsStreaming],
    base={"prompt": "one"},
    served="""
        prompt echo frequency_penalty logit_bias logprobs max_tokens n presence_penalty seed stop temperature top_p
        stream stream_options.include_usage
    """,
    harmless="model user stream_options.include_obfuscation",
    refused="best_of suffix",
    examples={"logit_bias": {"5": 1}},
    beside={"stream_options": {"stream": True}},
)

each_api = pytest.mark.parametrize("api", [COMPLETIONS], ids=lambda api: api.route)


@each_api
def test_every_field_has_a_decision(api):
    assert api.problems() == []


@pytest.mark.slow
@each_api
def test_the_server_keeps_every_decision(api, thinking_server, monkeypatch):
    thinking_server.say("<think>one</think>two")
    assert api.violations(thinking_server, monkeypatch) == []
