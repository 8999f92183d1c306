"""No field of an SDK is silently ignored. When a new release of one fails here, decide what its new fields do."""

from typing import Literal, TypedDict

import pytest
from anthropic.types import beta, message_count_tokens_params, message_create_params
from openai.types import chat, completion_create_params

from tests.support.chats import HELLO, WEATHER, WEATHER_FUNCTION, text
from tests.support.sdk_fields import Api

_GROUPS = {
    "built_in": "bash_{20241022,20250124},text_editor_{20241022,20250124,20250429,20250728},memory_20250818",
    "hosted": "advisor_20260301,code_execution_{20250522,20250825,20260120,20260521},"
    "tool_search_tool_{bm25,regex}{,_20251119},"
    "web_fetch_{20250910,20260209,20260309,20260318},web_search_{20250305,20260209,20260318}",
    "hosted_results": "{advisor,{,bash_,text_editor_}code_execution,mcp,tool_search,web_fetch,web_search}_tool_result",
    "efforts": "low,medium,high,xhigh,max",
    "sampling": "frequency_penalty logit_bias logprobs max_tokens n presence_penalty seed stop temperature top_p",
}
_SCHEMAS = {"type": "object"}, {"type": "object", "required": []}


def _turn(number):
    thought = {"type": "thinking", "thinking": "three four", "signature": ""}
    call = {"type": "tool_use", "id": f"t{number}", "name": "get_weather", "input": {"city": "Rome"}}
    result = {"type": "tool_result", "tool_use_id": f"t{number}", "content": "Sun and wind."}
    return [{"role": "assistant", "content": [thought, call]}, {"role": "user", "content": [result]}, *HELLO]


_LONG_HISTORY = [*HELLO, *(message for number in range(4) for message in _turn(number))]

MESSAGES = Api(
    route="/v1/messages",
    types=[
        beta.message_create_params.MessageCreateParamsStreaming,
        beta.message_count_tokens_params.MessageCountTokensParams,
        message_create_params.MessageCreateParamsStreaming,
        message_count_tokens_params.MessageCountTokensParams,
    ],
    base={
        "max_tokens": 50,
        "messages": [*HELLO, ..., *HELLO],
        "tools": [WEATHER, WEATHER | {"name": "one"}, WEATHER | {"name": "two"}],
    },
    served="""
        max_tokens stop_sequences stream system diagnostics.previous_message_id
        temperature top_k top_p seed ignore_eos cache_salt no_store min_tokens chat_template_kwargs output_format
        .cache_control[ephemeral] .ttl=1h
        thinking[{enabled,adaptive}] .budget_tokens .display={omitted,updates,titles}
        .effort={$efforts} .format[json_schema] [json_schema].schema
        tool_choice[{any,tool,none}] tool_choice[tool].name
        tool_choice[{auto,any,tool}].disable_parallel_tool_use

        [{custom,$built_in,wait_20261101}] [custom].{name,description,input_schema}
        .input_schema[object]{,.properties,.required}
        .{strict,defer_loading,input_examples,max_characters,max_wait_seconds}

        messages[{user,assistant,system}] .content .clear_at=next_user_message
        [{text,document,search_result,tool_reference,compaction}] [text].{text,data} [tool_reference].{name,tool_name}
        [document].{title,context,source[content]} [search_result].{title,source}
        [assistant].content[{thinking,redacted_thinking,tool_use}] [thinking].{thinking,signature}
        [tool_use].{id,name,input} [user].content[tool_result] .{tool_use_id,is_error,status=running,status=failed}
        {[system].content,.tool_changes}[tool_{addition,removal}] [tool_definition]

        [clear_thinking_20251015] .keep[{thinking_turns,tool_uses}]{,.value} .keep[all] .keep=all
        [clear_tool_uses_20250919] .trigger[{input_tokens,tool_uses}]{,.value} .clear_at_least[input_tokens]{,.value}
        .{clear_tool_inputs,exclude_tools}
    """,
    noticed="""
        [{image,container_upload}] [document].source[{base64,url,file}] .citations.enabled
        [{$hosted}] [{server_tool_use,mcp_tool_use,mcp_tool_listing,$hosted_results}]
        .allowed_callers=code_execution_{20250825,20260120,20260521}
        [compact_20260112] output_config.task_budget
    """,
    harmless="""
        betas user_profile_id workspace_id  # the SDK sends these as headers
        model metadata service_tier speed inference_geo billing_policy server_timeout_minutes
        fallbacks fallback_credit_token [fallback]  # no request is declined here, so none goes to another model
        resumption[{enabled,disabled}]  # no reply is paused here
        .block_binding [redacted_thinking].data [compaction].{encrypted_content,signature}  # no seal is checked here
        .eager_input_streaming [text].citations .{caller,toolset_name}
        .definition[{custom,$built_in}].defer_loading  # a tool that a message defines is offered from there on
        thinking[{disabled,between_tools}] tool_choice[auto]  # these and the rest are defaults, or the only value
        .{ttl=5m,display=summarized,clear_at=never,status=completed,allowed_callers=direct,media_type=text/plain}
        .name={bash,memory,str_replace_editor,str_replace_based_edit_tool,wait}
    """,
    refused="""
        thread compaction container mcp_servers resumption[enabled].token
        [{mcp_toolset,mcp_tool_reference,mcp_toolset_reference}]
        [{computer_{20241022,20250124,20251124},{computer,browser}_toolset_20260801,browser_state}]
        [user].content[{thinking,redacted_thinking,tool_use}] [assistant].content[tool_result]
        [{user,assistant}].content[tool_{addition,removal}]
    """,
    groups=_GROUPS,
    examples={
        "[custom].name": ("three", "four"),
        ".{input_schema,schema}": _SCHEMAS,
        ".required": ["a"],
        "[document].source": ({"type": "text", "data": "three"}, {"type": "content", "content": "four"}),
        "[search_result].content": ([text("one")], [text("two")]),
        ".tool": ({"type": "tool_reference", "name": "one"}, {"type": "tool_reference", "name": "two"}),
        "[compaction]": {"type": "compaction", "content": "three"},
        "[thinking].thinking": ("", "one"),
        "[thinking].signature": ("", "rs1.b25l"),
        "messages[system]": {"role": "system", "content": "three"},
        "[clear_tool_uses_20250919]": {
            "type": "clear_tool_uses_20250919",
            "trigger": {"type": "tool_uses", "value": 0},
        },
        ".trigger[tool_uses].value": (9, 0),
        ".exclude_tools": ["get_weather"],
        ".{trigger,clear_at_least}[input_tokens].value": (100_000, 0),
    },
    beside={"context_management": {"messages": _LONG_HISTORY}},
    extensions={
        "temperature": 0.5,
        "top_k": 2,
        "top_p": 0.5,
        "seed": 1,
        "ignore_eos": True,
        "cache_salt": "one",
        "no_store": True,
        "min_tokens": 1,
        "chat_template_kwargs": {"enable_thinking": True},
        "output_format": {"type": "json_schema", "schema": {"type": "object"}},
    },
)

# What both of OpenAI's routes take from vLLM and SGLang, or from this server, with a value that asks for something.
_SERVED_EXTENSIONS = {
    "top_k": 2,
    "min_p": 0.5,
    "repetition_penalty": 1.5,
    "min_tokens": 1,
    "ignore_eos": True,
    "stop_token_ids": [5],
    "stop_regex": "a+",
    "no_stop_trim": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "bad_words": ["one"],
    "allowed_token_ids": [5],
    "json_schema": {"type": "object"},
    "regex": "a+",
    "ebnf": 'root ::= "a"',
    "grammar": 'root ::= "a"',
    "guided_choice": ["a"],
    "guided_json": {"type": "object"},
    "guided_regex": "a+",
    "guided_grammar": 'root ::= "a"',
    "structured_outputs": {"choice": ["a"]},
    "prompt_logprobs": 0,
    "return_token_ids": True,
    "return_cached_tokens_details": True,
    "cache_salt": "one",
    "extra_key": "one",
    "no_store": True,
}
_HARMLESS_EXTENSIONS = {
    "priority": 1,
    "request_id": "one",
    "stream_interval": 2,
    "spaces_between_special_tokens": False,
}
_REFUSED_EXTENSIONS = {
    "custom_logit_processor": "one",
    "custom_params": {"one": 1},
    "grammar_lazy": True,
    "logprob_token_ids": [5],
    "repetition_detection": {"max_pattern_size": 2},
    "return_hidden_states": True,
    "return_tokens_as_token_ids": True,
    "logits_processors": ["one"],
    "lora_path": "one",
    "session_params": {"id": "one"},
    "structural_tag": "one",
    "truncate_prompt_tokens": 1,
    "use_beam_search": True,
}
_EXTENSIONS = _SERVED_EXTENSIONS | _HARMLESS_EXTENSIONS | _REFUSED_EXTENSIONS
_GROUPS |= {
    "served_extensions": " ".join(_SERVED_EXTENSIONS),
    "harmless_extensions": " ".join(_HARMLESS_EXTENSIONS),
    "refused_extensions": " ".join(_REFUSED_EXTENSIONS),
}
_FUNCTIONS = [{"type": "function", "function": {"name": name}} for name in ("one", "two")]

CHAT = Api(
    route="/v1/chat/completions",
    types=[chat.completion_create_params.CompletionCreateParamsStreaming],
    base={"messages": [*HELLO, ..., *HELLO], "tools": [WEATHER_FUNCTION, *_FUNCTIONS]},
    served="""
        $sampling max_completion_tokens top_logprobs stream stream_options.include_usage
        reasoning_effort={none,minimal,$efforts} response_format[json_{object,schema}] .json_schema.{schema,strict}
        prompt_cache_retention=in_memory prompt_cache_options{,.mode=explicit} .prompt_cache_breakpoint
        messages[{developer,system,user,assistant,tool}] .content [text]{,.text} [refusal] .refusal .tool_call_id
        [function] [function].id .function.{name,description,parameters,strict,arguments} parallel_tool_calls
        tool_choice={none,required} [allowed_tools] .allowed_tools.{mode=auto,mode=required,tools}
        $served_extensions chat_template_kwargs thinking_token_budget include_reasoning cache_control
        reasoning thinking enable_thinking prompt_cache_key prediction[content]
    """,
    noticed="""
        [{image_url,input_audio,file}] [assistant].audio [{developer,system,user,assistant}].name
        verbosity={low,high} prompt_cache_retention=24h .ttl=12h .json_schema.description separate_reasoning
    """,
    harmless="""
        model metadata user safety_identifier service_tier store
        prediction[content].content[text].prompt_cache_breakpoint
        stream_options.include_obfuscation .json_schema.name $harmless_extensions stream_reasoning
        modalities=text verbosity=medium response_format[text] tool_choice=auto  # these and the rest are defaults
        prompt_cache_options.mode=implicit .ttl=30m .prompt_cache_breakpoint.mode=explicit
    """,
    refused="""
        audio modalities=audio moderation web_search_options
        functions function_call [assistant].function_call messages[function] [custom]
        $refused_extensions add_generation_prompt chat_template documents input_ids
    """,
    groups=_GROUPS,
    examples={
        "logit_bias": {"5": 1},
        "tools[function].function.name": ("three", "four"),
        ".{parameters,schema}": _SCHEMAS,
        ".json_schema": tuple({"name": "one", "schema": schema} for schema in _SCHEMAS),
        ".allowed_tools.tools": (_FUNCTIONS[:1], _FUNCTIONS),
    },
    beside={"stream_options": {"stream": True}, "top_logprobs": {"logprobs": True}},
    extensions=_EXTENSIONS
    | {
        "chat_template_kwargs": {"enable_thinking": False},
        "thinking_token_budget": 5,
        "include_reasoning": False,
        "reasoning": {"effort": "none"},
        "thinking": {"type": "disabled"},
        "enable_thinking": False,
        "separate_reasoning": False,
        "stream_reasoning": False,
        "cache_control": {"type": "ephemeral"},
        "add_generation_prompt": False,
        "chat_template": "one",
        "documents": [{"text": "one"}],
        "input_ids": [5],
    },
)

COMPLETIONS = Api(
    route="/v1/completions",
    types=[completion_create_params.CompletionCreateParamsStreaming],
    base={"prompt": "one two"},
    served="$sampling prompt echo stream stream_options.include_usage $served_extensions",
    harmless="model user stream_options.include_obfuscation $harmless_extensions",
    refused="best_of suffix prompt_embeds thinking_token_budget $refused_extensions",
    groups=_GROUPS,
    examples={"logit_bias": {"5": 1}},
    beside={"stream_options": {"stream": True}},
    extensions=_EXTENSIONS | {"prompt_embeds": "one", "thinking_token_budget": 5},
)

each_api = pytest.mark.parametrize("api", [MESSAGES, CHAT, COMPLETIONS], ids=lambda api: api.route)


@each_api
def test_every_field_has_a_decision(api):
    assert api.problems() == []


@pytest.mark.slow
@each_api
def test_the_server_keeps_every_decision(api, thinking_server, monkeypatch):
    thinking_server.say("<think>one</think>two")
    assert api.violations(thinking_server, monkeypatch) == []


def test_the_walk_finds_what_is_undecided_stale_or_untrue(server, monkeypatch):
    class Options(TypedDict, total=False):
        mood: Literal["calm", "wild"]

    class Body(TypedDict, total=False):
        seed: int
        user: str
        n: int
        best_of: int
        options: Options

    api = Api(
        route="/v1/completions",
        types=[Body],
        base={"prompt": "one"},
        served="user",
        noticed="best_of",
        harmless="seed .mood=calm gone",
        refused="n",
    )
    assert api.problems() == ["options.mood=wild: has no decision", "gone: decides nothing"]
    assert [each.partition(":")[0] for each in api.violations(server, monkeypatch)] == ["seed", "user", "n", "best_of"]
