"""Whatever a model writes, in any call format and any reasoning format, is read the same however it is cut.

HYPOTHESIS_PROFILE=deep searches much longer.
"""

import itertools
import json
import re
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from runtime.prompt.calls.cursor import Cursor
from runtime.prompt.calls.format import Call, CallFormat, words_of
from runtime.prompt.calls.formats import FORMATS, GEMMA_4, HERMES, NEAR_MISSES, QWEN_XML
from runtime.prompt.calls.parser import CallParser
from runtime.prompt.conversation import CallStart
from runtime.prompt.replies import reasoning
from runtime.prompt.replies.parts import as_message, join_deltas
from runtime.prompt.replies.reader import ReplyReader
from runtime.prompt.scanner import Scanner
from runtime.protocols.responses.custom_input import CustomInput

pytestmark = pytest.mark.slow

CALL_FORMATS = list(dict.fromkeys(itertools.chain(*FORMATS.values())))
REASONING_FORMATS = [each for each in vars(reasoning).values() if isinstance(each, reasoning.ReasoningFormat)]
PROPERTIES = {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}, "l": {"items": {"$ref": "#/properties/l"}}}
TOOLS = {"f": {"type": "object", "properties": PROPERTIES}, "fg": {}, "a.b-c": {"$ref": "#"}}
VALUES = ["", "a", "b " * 40, 'é🙂"\\\n', " 1", "true", -1, 1e300, 0.5, None, True, [], [[1], "a"], {"k": {"": None}}]
SPLICES = [
    *"{}[]()<>\"'\\,:;= \n\t\0\x85\u2028é🙂",
    *("\\u", "\\ud83d", "\\ude42", "\\u0000", "\\'", "NaN", "-Infinity", "1e999", "-", "01", "None", "9" * 4400),
    *('"id": "x", ', '"type": "function", ', '"function": {', '"arguments": "{}", ', '"other": [1], ', "[" * 110),
    *("```", "to=functions.f", "<|constrain|>"),
]
# Letters that no format has. Each is put into a reply at most once, so it shows whether that place came through.
TRACERS = [chr(code) for code in range(0x4E00, 0x4E08)]


class Model(NamedTuple):
    calls: CallFormat
    thoughts: reasoning.ReasoningFormat | None
    start: reasoning.ReplyStart = "undecided"
    vouched: bool = False
    after_text: bool = True
    stop: tuple[str, ...] = ()

    @property
    def signs(self):
        """Each marker is a control token, which the splitter gets as one character."""
        return self.thoughts.signs(self.thoughts.markers) if self.thoughts else {}

    def signed(self, text):
        for marker, sign in self.signs.items():
            text = text.replace(marker, sign)
        return text

    def read(self, pieces):
        """The parts of a reply whose tokens are these pieces of text, and the markers in them."""
        splitter = self.thoughts and reasoning.ThinkingSplitter(self.thoughts, self.signs, self.start, TOOLS)
        parser = CallParser(self.calls, TOOLS, vouched=self.vouched, after_text=self.after_text)
        reader = ReplyReader(SimpleNamespace(push=str, flush=str), splitter, parser, self.stop, False)
        tokens = [token for piece in pieces for token in re.split("([\udc00-\udcff])", piece)]
        return join_deltas([*itertools.chain(*map(reader.push, tokens)), *reader.flush()])


def some_model(rng, calls):
    thoughts = reasoning.HARMONY if calls.in_header else rng.choice([None, *REASONING_FORMATS])
    start = rng.choice(["undecided", "undecided", "thinking", "answer"])
    stop = rng.choice([(), (), (), ("b b",), ("\n\n", "}<")])
    return Model(calls, thoughts, start, vouched=rng.random() < 0.3, after_text=rng.random() < 0.8, stop=stop)


def some_calls(rng, model):
    """Mostly in its own format."""
    format = rng.choice([model.calls, model.calls, *model.calls.variants, rng.choice([*NEAR_MISSES, *CALL_FORMATS])])
    calls = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        arguments = {key: rng.choice(VALUES) for key in rng.sample("snlx", rng.randrange(4))}
        calls.append(Call(rng.choice([*TOOLS, "f", "f", "unknown"]), arguments, "123456789"))
    return format.write(calls)


def some_reply(rng, model):
    """Prose, thoughts and calls, which are then spoilt: a little, or until only their words are left."""
    text = ""
    for _ in range(rng.randint(1, 3)):
        part = rng.choice([some_calls(rng, model), some_calls(rng, model), "Well, so. ", "\n"])
        text += model.thoughts.written(part) if model.thoughts and rng.random() < 0.3 else part
    tags = words_of(f"{model.calls.framing} {model.thoughts.written('') if model.thoughts else ''}")
    for _ in range(rng.choice([0, 1, 1, 2, 3, 30])):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 1, 5, 20, len(text)])
        repeat = text[rng.randint(0, len(text)) :][:40]
        text = text[:start] + rng.choice(["", repeat, rng.choice(tags), rng.choice(SPLICES)]) + text[end:]
    for tracer in TRACERS[: rng.choice([0, 1, 2, 8])]:
        place = rng.choice([len(text), rng.randint(0, len(text))])
        text = text[:place] + tracer + text[place:]
    return model.signed(text)


def some_pieces(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 5, len(text) // 3, len(text) * 3])))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def spelt(parts):
    return [(part.kind.__name__, part.name, part.id_suffix, part.text) for part in parts]


def is_json(text):
    try:
        json.loads(text, parse_int=len)
    except ValueError:
        return False
    return True


def check_reply(model, text, pieces):
    parts = model.read([text])
    assert spelt(model.read(pieces)) == spelt(parts)
    output = "".join(part.text for part in parts)
    assert output.encode() is not None and as_message(parts, "id")  # no lone surrogate, which no client could get
    calls = [part for part in parts if part.kind is CallStart]
    assert all(call.name in TOOLS and call.text[:1] in ("{", "") for call in calls)

    # Only a stop string, a channel's header, or a call's id or further members may keep text from the caller.
    has_headers = model.thoughts and model.thoughts.header_end
    if model.stop or has_headers:
        return
    if not calls and not model.thoughts:
        assert output == text
    if not calls or not re.search(r'"name"|"function"|\[CALL_ID\]', text):
        tracers = [each for each in text if each in TRACERS]
        found = [each for each in output if each in TRACERS]
        is_cut_short = calls and parts[-1] is calls[-1] and not is_json(calls[-1].text)  # its last value may be lost
        assert found == (tracers[: len(found)] if is_cut_short else tracers)


@pytest.mark.parametrize("calls", CALL_FORMATS, ids=lambda format: ascii(format.head))
@given(rng=st.randoms(use_true_random=True))
def test_any_reply_reads_the_same_however_it_is_cut_and_loses_no_text(calls, rng):
    model = some_model(rng, calls)
    text = some_reply(rng, model)
    pieces = some_pieces(rng, text)
    note(f"{model[1:]}\n{pieces!a}")
    check_reply(model, text, pieces)


def test_the_word_at_which_an_announced_call_goes_wrong_is_text():
    model = Model(FORMATS["mistral",][0], None, vouched=True)
    parts = model.read('[TOOL_CALLS]f[ARGS]{"s": Paris, "n": 1}')
    assert [part.text for part in parts] == ['{"s": ', 'Paris, "n": 1}']


def characters_handled(model, text):
    """What the parser copies or searches, when tokens have 4 characters. Unlike a time, this is exact."""
    sizes = []

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(self, argument):
            held = getattr(self, "_text", None)
            result = method(self, argument)
            copy = self._text if getattr(self, "_text", None) is not held else ""
            sizes.append(1 + sum(len(each) for each in (argument, result, copy) if isinstance(each, str)))
            return result

        patch.setattr(owner, name, watched)

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (Cursor, "feed"), (Cursor, "seek"), (Cursor, "since"), (Scanner, "feed"):
            watch(owner, name)
        model.read(text[start : start + 4] for start in range(0, len(text), 4))
    return sum(sizes)


def check_linear(model, before, loop, after):
    """Four times the text would take 16 times the work if that were quadratic."""
    count = max(1000 // len(loop), 10)
    short, long = (characters_handled(model, before + loop * count * factor + after) for factor in (1, 4))
    assert long < 7 * short


@pytest.mark.parametrize(
    ("calls", "before", "loop"),
    [
        (HERMES, "", "<tool_call>"),
        (GEMMA_4, "", "<|tool_call>call:f{}<tool_call|>"),
        (HERMES, "<function=f>\n<parameter=s>\n", "</parameter>\n"),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=n>\n", "</parameter>\n"),
    ],
)
def test_a_model_that_is_stuck_on_a_tag_costs_linear_work(calls, before, loop):
    check_linear(Model(calls, None), before, loop, "")


@settings(max_examples=settings().max_examples // 4)
@given(rng=st.randoms(use_true_random=True))
def test_a_model_that_is_stuck_in_any_loop_costs_linear_work(rng):
    model = some_model(rng, rng.choice(CALL_FORMATS))._replace(stop=())
    pieces = re.split(r'(?=[<\[{"\n,])|(?<=[>\]}"\n])', some_reply(rng, model))
    start = rng.randrange(len(pieces))
    end = start + rng.choice([1, 1, 2, 3, 5, 12])
    before, loop, after = map("".join, (pieces[:start], pieces[start:end], pieces[end:]))
    note(f"{model}\n{before!a}\n{loop!a}\n{after!a}")
    check_linear(model, before, loop or " ", rng.choice([after, ""]))


@given(rng=st.randoms(use_true_random=True))
def test_a_custom_tools_input_is_the_same_however_its_spoilt_arguments_are_cut(rng):
    text = json.dumps({"input": "".join(rng.choices(SPLICES[:40], k=9))}, ensure_ascii=rng.random() < 0.5)
    for _ in range(rng.randrange(3)):
        place = rng.randint(0, len(text))
        text = text[:place] + rng.choice(SPLICES) + text[place + rng.randrange(3) :]
    whole = CustomInput().feed(text)
    assert "".join(map(CustomInput().feed, some_pieces(rng, text))).encode() == whole.encode()
