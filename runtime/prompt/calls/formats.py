"""The call formats that are known. To add one, give it a row in `FORMATS`. Nothing else needs to change:

    ("my_model",): (CallFormat('<call name="NAME">ARGUMENTS</call>'),),

A template has the format that writes a sample call exactly as it does, white space included. For one that has none,
the start-up log shows how it wrote that call. The tests in tests/prompt/test_call_*.py try every row.
"""

from dataclasses import replace

from runtime.prompt.calls.format import CallFormat, Listing, Notation

_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_OBJECT_WITH_ID = '{"name": "NAME", "arguments": ARGUMENTS, "id": "ID"}'
_PYTHON = Notation(true="True", false="False", null="None")


def _list(opening: str, closing: str = "", call: str = _OBJECT) -> CallFormat:
    return CallFormat(call, separator=", ", opening=f"{opening}[", closing=f"]{closing}")


HERMES = CallFormat(f"<tool_call>\n{_OBJECT}\n</tool_call>")
_HERMES_LINE = CallFormat(f"<tool_call>{_OBJECT}</tool_call>")

_LLAMA_OBJECT = CallFormat('{"name": "NAME", "parameters": ARGUMENTS}', separator="; ")
LLAMA_3 = replace(_LLAMA_OBJECT, variants=(replace(_LLAMA_OBJECT, opening="<|python_tag|>"),))
_FUNCTION_TAG = CallFormat("<function=NAME>ARGUMENTS</function>", separator="")

_QWEN_ARGUMENTS = Listing("<parameter=KEY>\nVALUE\n</parameter>\n")
_UNOPENED_XML = CallFormat("<function=NAME>\nARGUMENTS</function>\n</tool_call>", _QWEN_ARGUMENTS)
QWEN_XML = CallFormat(f"<tool_call>\n{_UNOPENED_XML.call}", _QWEN_ARGUMENTS)
_QWEN_CODER = replace(QWEN_XML, arguments=replace(_QWEN_ARGUMENTS, notation=_PYTHON))

_GLM_4_5 = CallFormat(
    "<tool_call>NAME\nARGUMENTS</tool_call>", Listing("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n")
)
_GLM_4_7 = CallFormat(
    "<tool_call>NAMEARGUMENTS</tool_call>", Listing("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"), separator=""
)

_MINISTRAL = CallFormat("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", separator="")
_MISTRAL_SMALL = CallFormat("[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS", separator="")
_MISTRAL_NEMO = _list("[TOOL_CALLS]", call=_OBJECT_WITH_ID)
_MISTRAL_7B = _list("[TOOL_CALLS] ", call=_OBJECT_WITH_ID)

_GEMMA_ARGUMENTS = Notation(quote='<|"|>', comma=",", colon=":", sorts_keys=True)
GEMMA_4 = CallFormat("<|tool_call>call:NAMEARGUMENTS<tool_call|>", _GEMMA_ARGUMENTS, separator="")
_EARLY_GEMMA_4 = replace(GEMMA_4, arguments=replace(_GEMMA_ARGUMENTS, null="None"))


def _addressed(header: str, *variants: CallFormat) -> CallFormat:
    return CallFormat(f"{header}<|message|>ARGUMENTS", separator=None, in_header=True, variants=variants)


HARMONY = _addressed(
    " to=functions.NAME<|channel|>commentary json",
    _addressed("<|channel|>commentary to=functions.NAME <|constrain|>json"),
    _addressed("<|channel|>commentary to=functions.NAME<|constrain|>json"),
    _addressed("<|channel|>commentary to=functions.NAME json"),
    _addressed("<|channel|>commentary to=functions.NAME"),
    _addressed(" to=functions.NAME<|channel|>commentary <|constrain|>json"),
)

_KEYWORDS = Listing("KEY=VALUE", ", ", _PYTHON, quotes_strings=True)
PYTHONIC = CallFormat("NAME(ARGUMENTS)", _KEYWORDS, separator=", ", opening="[", closing="]")
_OLMO_3 = CallFormat(
    "NAME(ARGUMENTS)", replace(_KEYWORDS, notation=Notation()), opening="<function_calls>", closing="</function_calls>"
)

_DEEPSEEK_V3_1 = CallFormat(
    "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",  # noqa: RUF001
    separator="",
    opening="<｜tool▁calls▁begin｜>",  # noqa: RUF001
    closing="<｜tool▁calls▁end｜>",  # noqa: RUF001
)

# By the names that --tool-call-parser takes, of which the first is ours. It selects the first format of its row,
# unless the template writes another of them.
FORMATS: dict[tuple[str, ...], tuple[CallFormat, ...]] = {
    ("hermes", "qwen", "qwen25", "granite4"): (HERMES, _HERMES_LINE),
    ("qwen3_coder", "qwen3_xml", "step3p5"): (QWEN_XML, _QWEN_CODER),
    ("glm45", "glm"): (_GLM_4_5, _GLM_4_7),
    ("glm47",): (_GLM_4_7, _GLM_4_5),
    ("mistral",): (_MINISTRAL, _MISTRAL_SMALL, _MISTRAL_NEMO, _MISTRAL_7B),
    ("gemma4",): (GEMMA_4, _EARLY_GEMMA_4),
    ("gpt_oss", "openai"): (HARMONY,),
    ("llama3", "llama3_json", "llama4_json"): (LLAMA_3, _FUNCTION_TAG),
    ("pythonic", "llama4_pythonic"): (PYTHONIC,),
    ("olmo3",): (_OLMO_3,),
    ("granite",): (_list("<|tool_call|>"),),
    ("phi4_mini_json",): (_list("functools"),),
    ("json_list", "xlam"): (
        _list("<tool_call>", "</tool_call>"),
        _list("<TOOLCALL>", "</TOOLCALL>"),
        _list("<tool_calls>", "</tool_calls>", _OBJECT_WITH_ID),
    ),
    ("deepseekv31", "deepseek_v31"): (_DEEPSEEK_V3_1,),
}

# What small models write in place of the format that they were shown. A call's id names its place here: only append.
NEAR_MISSES = (
    HERMES,
    _HERMES_LINE,
    _list("<tool_call>", "</tool_call>"),
    _list("<tool_call>\n", "\n</tool_call>"),
    CallFormat(_OBJECT),
    _LLAMA_OBJECT,
    _list(""),
    CallFormat(f"```json\n{_OBJECT}\n```"),
    _list("```json\n", "\n```"),
    CallFormat(f"```\n{_OBJECT}\n```"),
    _list("```\n", "\n```"),
    *(CallFormat(f"```{language}\n{_OBJECT}\n```") for language in ("tool_call", "xml")),
    *(CallFormat(f"<{tag}>\n{_OBJECT}\n</{tag}>") for tag in ("tools", "function_call", "tool_calls")),
    _list("<tool_calls>", "</tool_calls>"),
    QWEN_XML,
    _UNOPENED_XML,
    _FUNCTION_TAG,
    PYTHONIC,
    CallFormat("NAME(ARGUMENTS)", _KEYWORDS),
    CallFormat("NAME(ARGUMENTS)", _KEYWORDS, opening="```tool_code\n", closing="\n```"),
    CallFormat("NAME\nARGUMENTS"),
)
