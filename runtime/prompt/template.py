"""Finds a model's chat templates, and runs them in a sandbox with the settings and helpers of `transformers`."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from runtime.errors import ConfigError, InvalidRequestError
from runtime.prompt.marks import BREAK, marked_json, unmarked, well_formed
from runtime.prompt.tokenizer import read_json

Turn: TypeAlias = dict[str, Any]  # a message as templates know it
Variables: TypeAlias = dict[str, Any]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_MAX_VERDICTS = 1024  # the attributes of a Jinja namespace may be named by a request, so there is no natural bound
_DICT_ATTRIBUTES = frozenset(dir(dict))
_BEYOND_ASCII = re.compile("[^\x00-\x7e\ud800-\udfff]")  # leaves out the surrogates, of which marks are made


def find_sources(folder: Path, override: str | None) -> dict[str, str]:
    """The Jinja sources by name. Files take precedence over tokenizer_config.json."""
    if override is not None:
        return {"default": _read(Path(override))}
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    default = folder / "chat_template.jinja"
    if default.exists():
        files["default"] = default
    if files:
        return {name: _read(path) for name, path in files.items()}
    listed = read_json(folder / "tokenizer_config.json").get("chat_template") or []
    if isinstance(listed, str):
        return {"default": listed}
    return {item["name"]: item["template"] for item in listed}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the chat template: {error}. Give --chat-template a Jinja file") from None


class _GenerationTag(ext.Extension):
    """{% generation %} tells trainers which text is the assistant's. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox with the same rules but faster attribute look-ups, which take most of a long rendering."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols])
        self._safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Remembers Jinja's verdict, which depends only on the type and the name."""
        key = type(obj), attr
        if key in self._safe:
            return True
        is_safe = super().is_safe_attribute(obj, attr, value)
        if is_safe and len(self._safe) < _MAX_VERDICTS:
            self._safe.add(key)
        return is_safe

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up `message.role` as a key at once. Jinja would first try the attribute, and catch the error."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    text = marked_json(value, indent=indent, separators=separators, sort_keys=sort_keys)
    if ensure_ascii:
        return _BEYOND_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
    return text


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Template:
    def __init__(self, source: str, named_tokens: dict[str, str]) -> None:
        environment = _Sandbox()
        environment.filters["tojson"] = _tojson
        environment.globals |= named_tokens | {"raise_exception": _raise_exception, "documents": None}
        environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(f"the chat template has an error on line {error.lineno}: {error.message}") from None
        self.source = source

    def render(self, turns: list[Turn], tools: list[Any] | None, variables: Variables, *, reply: bool = True) -> str:
        """With `reply`, the text ends by opening the assistant's turn."""
        try:
            return self._compiled.render(variables, messages=turns, tools=tools, add_generation_prompt=reply)
        except Exception as error:  # a template is a program, and the request is its input
            reason = well_formed(unmarked(str(error)).replace(BREAK, ""))
            raise InvalidRequestError(f"the model's chat template refused this conversation: {reason}") from None
