"""The grammar of calls in a format. It allows only the format's own spacing, so a call comes back as the same text."""

from collections.abc import Sequence
from dataclasses import replace

from runtime.prompt.calls.argument_grammar import arguments_grammar
from runtime.prompt.calls.format import ARGUMENTS, ID, ID_LENGTH, NAME, CallFormat, words_of
from runtime.prompt.conversation import Tool
from runtime.prompt.grammars.lark import ANY_TEXT, Lark, either, text, without


class CallGrammar:
    def __init__(self, lark: Lark, own: CallFormat, barred_start: str = "") -> None:
        """No text may begin with `barred_start`."""
        self._lark = lark
        self._unbarred = ANY_TEXT + (_not_starting(text(barred_start)) if barred_start else "")
        # A variant is the model's only if the model has its tokens.
        variants = [each for each in own.variants if lark.is_token(words_of(each.head)[0])]
        self._formats = [own, *(replace(each, separator=own.separator) for each in variants)]

    def calls(self, tools: list[Tool], *, required: bool, many: bool, after_text: bool) -> str:
        """A schema is enforced if its tool is strict or a call is `required`. Otherwise any arguments will do."""
        lark = self._lark
        notation = self._formats[0].arguments
        arguments = {}
        for tool in tools:
            schema = tool.parameters if tool.strict or required else {}
            subject = f"the schema of the tool {tool.name!r}" if schema else "the arguments"
            arguments[tool.name] = arguments_grammar(lark, notation, schema, subject, lenient=not tool.strict)
        return either(*(self._calls_in(each, arguments, many=many, after_text=after_text) for each in self._formats))

    def prose(self, tools: Sequence[Tool] | None = None) -> str:
        """Any text that would not be taken for a call, or for one to these `tools`.

        Give them only if there is no call in the grammar: llguidance never takes back what it has read as text.
        """
        expression = self._unbarred
        for format in self._formats:
            words = list(map(text, words_of(format.head)))
            if format.tag:
                expression += without(format.tag)
            elif tools is None and not format.in_header:
                expression += _not_starting(*words)
            elif tools and not format.in_header:
                names = either(*(text(tool.name) for tool in tools))
                expression += _not_starting(*words, names, text(words_of(format.pieces[2])[0]))
        return self._lark.terminal(expression)

    def _calls_in(self, format: CallFormat, arguments: dict[str, str], *, many: bool, after_text: bool) -> str:
        lark = self._lark
        first = lark.framing(format.head)
        if after_text and format.tag:
            first = f"{self._text_and_tag(format.tag)} {lark.framing(format.head.removeprefix(format.tag))}"
        call = lark.rule(either(*(self._call(format, name, each) for name, each in arguments.items())))
        more = ""
        if many and format.separator is not None:
            more = f"({lark.framing(format.separator + format.pieces[0])} {call})*"
        return f"{first} {call} {more} {lark.framing(format.closing)}"

    def _call(self, format: CallFormat, name: str, arguments: str) -> str:
        """From its first field on."""
        fields = {NAME: text(name), ID: f"/[A-Za-z0-9]{{{ID_LENGTH}}}/", ARGUMENTS: arguments}
        return " ".join(fields.get(piece) or self._lark.framing(piece) for piece in format.pieces[1:])

    def _text_and_tag(self, tag: str) -> str:
        if self._lark.is_token(tag):
            return f"{self.prose()}? {self._lark.framing(tag)}"
        return self._lark.rule(f"({self._unbarred}) {text(tag)}", "lazy")


def _not_starting(*words: str) -> str:
    """More of a terminal's expression. Any space may precede each word."""
    spaced = " ".join(rf"/\s*/ {word}" for word in words)
    return f" & ~({spaced} {ANY_TEXT})"
