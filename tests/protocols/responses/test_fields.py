"""What each field, item and tool of the SDK's Responses types does. `tests/support/sdk_fields.py` has the notation."""

import pytest
from openai.types.beta import response_create_params as beta_create_params
from openai.types.beta.responses import input_token_count_params as beta_count_params
from openai.types.responses import input_token_count_params, response_create_params

from runtime.protocols.signatures import seal
from tests.support.chats import HELLO
from tests.support.responses import respond
from tests.support.sdk_fields import Api

_GROUPS = {
    "hosted": "apply_patch,clock,code_interpreter,computer{,_use_preview},file_search,image_generation,"
    "{local_,}shell,mcp,programmatic_tool_calling,video_read,web_search{,_2025_08_26,_preview{,_2025_03_11}}",
    "named_hosted": "apply_patch,clock,code_interpreter,computer{,_use_preview},file_search,image_generation,"
    "shell,mcp,programmatic_tool_calling,web_search{,_2025_08_26,_preview{,_2025_03_11}}",
    "forced_hosted": "apply_patch,code_interpreter,computer{,_use,_use_preview},file_search,image_generation,"
    "shell,mcp,programmatic_tool_calling,web_search_preview{,_2025_03_11}",
    "hosted_items": "{apply_patch,clock,computer,local_shell,multi_agent,shell,video_{metadata,read}}_call{,_output},"
    "{code_interpreter,file_search,image_generation,mcp,web_search}_call,mcp_{list_tools,approval_{request,response}},"
    "program{,_output},reasoning_deadline",
    "hosted_details": "{file,web}_search_call.results,web_search_call.action.sources,code_interpreter_call.outputs,"
    "{message.input_image,computer_call_output.output}.image_url",
    "calls": "{function,custom_tool,tool_search}_call",
    "results": "{function_call,custom_tool_call,tool_search}_output",
}


def _functions(*names, **fields):
    return [{"type": "function", "name": name} | fields for name in names]


def _namespaces(*names, **fields):
    return [{"type": "namespace", "name": name, "tools": _functions("one", "five", **fields)} for name in names]


_SEARCH = {"type": "tool_search", "execution": "client"}
_WAITING = [*_functions("five", "six", defer_loading=True), *_namespaces("five", "six", defer_loading=True)]
_THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "one"}]}
_HISTORY = [*HELLO, _THOUGHT, {"type": "additional_tools", "tools": [_SEARCH | {"description": "Finds."}, *_WAITING]}]
_JSON = {"type": "json_object"}
_SCHEMAS = {"type": "object"}, {"type": "object", "required": []}


def _api(response_id="", item_id=""):
    return Api(
        route="/v1/responses",
        types=[
            response_create_params.ResponseCreateParamsStreaming,
            input_token_count_params.InputTokenCountParams,
            beta_create_params.ResponseCreateParamsStreaming,
            beta_count_params.InputTokenCountParams,
        ],
        base={"input": [*_HISTORY, ..., *HELLO], "tools": [*_functions("one", "two"), *_namespaces("one", "two")]},
        served="""
            input instructions previous_response_id max_output_tokens temperature top_p top_logprobs stream store
            parallel_tool_calls truncation=auto include={reasoning.encrypted_content,message.output_text.logprobs}
            .effort={none,minimal,low,medium,high,xhigh,max} reasoning.context={current_turn,all_turns}
            .format[json_{object,schema}] [json_schema].{schema,strict}
            .prompt_cache_breakpoint prompt_cache_retention=in_memory prompt_cache_key
            prompt_cache_options{,.mode=explicit,.prewarm,.comparison_response_id}
            input[{message,reasoning,$calls,$results,additional_tools,configuration_update,current_time_reminder}]
            input[item_reference]{,.id} [message].role={user,assistant,system,developer} .content .output
            [{input,output,reasoning,summary}_text]{,.text} [refusal] .refusal .encrypted_content .current_time
            .call_id .name .namespace .arguments [custom_tool_call].input
            [{function,custom,namespace,tool_search}] .description .parameters .strict .defer_loading
            [grammar] [grammar].{definition,syntax=regex} [tool_search].execution=client .tools.replace
            tool_choice={none,required} tool_choice[allowed_tools]{,.mode=auto,.mode=required,.tools}
            input[configuration_update].text.format[text] input[agent_message]{,.author,.recipient} [encrypted_content]
            # These are only repeated in the response.
            metadata reasoning.{summary={auto,concise,detailed},context=auto} text.verbosity=medium
            tools{,[namespace].tools}{[{function,custom}].allowed_callers=direct,[custom].format[text]}
        """,
        noticed="""
            [{$hosted}] input[{$hosted_items}] [input_{image,file,audio,video_reference}]
            [tool_search].execution=server .allowed_callers=programmatic [grammar].syntax=lark
            text.verbosity={low,high} reasoning.mode prompt_cache_retention=24h .ttl=12h multi_agent
            [json_schema].description
        """,
        harmless="""
            model user safety_identifier service_tier access_programs storage_routing stream_options image
            max_tool_calls background_options include={$hosted_details}  # about what is not served
            .id .status .phase .annotations .logprobs .caller .async .output_schema reasoning.generate_summary
            [function_call_output].{name,namespace} [tool_search_{call,output}].execution [additional_tools].role
            input[tool_search_output].tools{,[namespace].tools}[{function,custom}].defer_loading
            [json_schema].name .{reference,remove}[{$named_hosted}] .agent
            betas  # the SDK sends it as a header
            .format[text] tool_choice=auto truncation=disabled .allowed_callers=direct  # defaults
            prompt_cache_options.mode=implicit .ttl=30m .prompt_cache_breakpoint.mode=explicit
        """,
        refused="""
            background conversation prompt personality context_management moderation .experimental
            input[compaction{,_trigger}] tool_choice[{$forced_hosted}]
            continue_final_message logprobs max_completion_tokens previous_input_messages prompt_logprobs
            reasoning_effort
        """,
        groups=_GROUPS,
        examples={
            "previous_response_id": response_id,
            "input[item_reference].id": (item_id, "user"),
            "[reasoning_text].text": ("three", "four"),  # unlike the summary, which would stand in for it
            ".encrypted_content": (seal("three"), seal("four")),
            ".{parameters,schema}": _SCHEMAS,
            ".{tools,definition}[{function,custom,namespace}].name": ("three", "four"),
            ".add.reference[{function,custom,namespace}].name": ("five", "six"),
            ".add.reference[{function,custom}].namespace": "six",
            ".reference": {"type": "clock"},
            ".tools.replace": ([], [{"definition": _functions("eight")[0]}]),
            "[additional_tools].tools": (_functions("eight"), _functions("nine")),
            "input[configuration_update]": {"type": "configuration_update", "text": {"format": _JSON}},
            ".experimental": {"persistent": {"deadline": "24h"}},
            "metadata": {"one": "two"},
            "[namespace].tools": _functions("seven"),
            "[allowed_tools].tools": (_functions("one"), _functions("two")),
            ".{tools,definition}[tool_search]": _SEARCH,
            "[tool_search_call]": {"type": "tool_search_call", "call_id": "three", "arguments": {}},
            "[tool_search_output]": {"type": "tool_search_output", "call_id": "three", "tools": []},
        },
        extensions={
            "continue_final_message": True,
            "logprobs": True,
            "max_completion_tokens": 2,
            "previous_input_messages": HELLO,
            "prompt_logprobs": 0,
            "reasoning_effort": "low",
        },
    )


@pytest.mark.slow
def test_every_field_has_a_decision():
    assert _api().problems() == []


@pytest.mark.slow
def test_the_server_keeps_every_decision(thinking_server, monkeypatch):
    thinking_server.say("<think>one</think>two")
    stored = respond(thinking_server, input=[HELLO[0] | {"id": "user"}])
    violations = _api(stored["id"], stored["output"][-1]["id"]).violations(thinking_server, monkeypatch)
    # These need a later request, a prompt that is too long, or a body with no search in it yet. Other tests have those.
    unseen = "store", "truncation=auto", "execution=client", "tools[tool_search].description", "reference[tool_search]"
    assert [each for each in violations if not each.partition(": ")[0].endswith(unseen)] == []
