"""Tokens to deltas: characters, stop strings, reasoning and tool calls."""

import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radix.tokens import pack
from runtime.prompt.calls.formats import HERMES, LLAMA_3
from runtime.prompt.calls.parser import CallParser
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import CallDelta, CallStart, Prompt, TextDelta
from runtime.prompt.replies.reader import Detokenizer, ReplyReader
from runtime.prompt.replies.reasoning import THINK, ThinkingSplitter
from tests.support.prompts import CLOCK, WEATHER, assistant, chat, joined, open_reader, read, user

BARE = LLAMA_3
ARGUMENTS = '{"zone": "a \\"}\\" </tool_call> é", "days": {"n": [1]}}'
BODY = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = f"<tool_call>\n{BODY}\n</tool_call>"


def reader_of(pieces, *, format=None, vouched=False, opened=None, stop=(), keep_stop=False):
    """A reader for a vocabulary in which token i is `pieces[i]`."""
    vocabulary = SimpleNamespace(piece=pieces.__getitem__, pads_first_word=False)
    calls = CallParser(format, {"weather": {}, "clock": {}}, vouched=vouched, after_text=True) if format else None
    thinking = None if opened is None else ThinkingSplitter(THINK, {}, "thinking" if opened else "undecided")
    return ReplyReader(Detokenizer(vocabulary, [], (), {}, starts_text=True), thinking, calls, stop, keep_stop)


def parse(text, cuts=None, **options):
    """The blocks of a reply, and its stop string. With no `cuts`, whole and byte by byte must agree."""
    data = text.encode()
    if cuts is None:
        whole = parse(text, [], **options)
        assert parse(text, range(len(data)), **options) == whole
        return whole
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]
    reader = reader_of(pieces, **options)
    return read(reader, range(len(pieces))), reader.matched_stop


@pytest.fixture
def byte_codec(tmp_path):
    return Codec.load(tmp_path, None, None)


def test_characters_come_whole_and_at_once(byte_codec):
    reader = open_reader(byte_codec, None)
    assert [reader.push(byte) for byte in "🙂".encode()] == [[], [], [], [TextDelta("🙂")]]
    for _ in range(2000):
        assert [reader.push(byte) for byte in "\ufffd".encode()] == [[], [], [TextDelta("\ufffd")]]
    assert read(reader, b"\xffa\xf0\x9f") == [("text", "\ufffda\ufffd")]


@pytest.mark.parametrize(("reply", "expected"), [(b"\x99\x82 ok", " ok"), (b"ok", "ok")])
def test_a_prompt_that_ends_inside_a_character_is_not_echoed(byte_codec, reply, expected):
    options = {"constrained": False, "stop": (), "skip_special_tokens": True, "keep_stop": False}
    reader = byte_codec.reader(None, Prompt(pack(list(b"Hi \xf0\x9f"))), **options)
    assert read(reader, reply) == [("text", expected)]


def test_special_tokens_are_skipped_on_request(byte_codec):
    assert read(open_reader(byte_codec, None), [97, 256, 999, 98]) == [("text", "ab")]
    assert read(open_reader(byte_codec, None, skip_special_tokens=False), [97, 256]) == [("text", "a<|im_start|>")]


def test_sentencepiece_keeps_its_first_space_only_when_text_is_continued(codec_of):
    codec = codec_of("chatml", "metaspace")
    tokens = codec.tokenizer.encode("the city 🙂")
    prefilled = chat(user("U"), assistant("In"), prefill=True)
    assert read(open_reader(codec, chat(user("U"))), tokens) == [("text", "the city 🙂")]
    assert read(open_reader(codec, None), tokens) == [("text", " the city 🙂")]
    assert read(open_reader(codec, prefilled), tokens) == [("text", " the city 🙂")]


def test_no_part_of_a_stop_string_is_sent_and_nothing_else_is_held():
    reader = reader_of([b"xE", b"N", b"Dy", b"!"], stop=("END",))
    assert [reader.push(token) for token in (0, 1, 3)] == [[TextDelta("x")], [], [TextDelta("EN!")]]
    assert [reader.push(token) for token in (0, 1, 2, 3)] == [[TextDelta("x")], [], [], []]
    assert (reader.matched_stop, reader.flush()) == ("END", [])


@pytest.mark.parametrize(
    ("text", "stop", "expected", "matched"),
    [("xEN", ("END",), "xEN", None), ("1b2a", ("a", "b"), "1", "b"), ("ab", ("",), "ab", None)],
)
def test_stop_strings(text, stop, expected, matched):
    assert parse(text, stop=stop) == ([("text", expected)], matched)


@given(
    text=st.text("abé", max_size=12),
    stop=st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3),
    keep_stop=st.booleans(),
    cuts=st.lists(st.integers(0, 20)),
)
def test_stop_strings_agree_with_a_naive_search(text, stop, keep_stop, cuts):
    expected, matched = text, None
    for end in range(len(text) + 1):
        if found := [each for each in stop if text[:end].endswith(each)]:
            matched = max(found, key=len)
            expected = text[: end if keep_stop else end - len(matched)]
            break
    assert parse(text, cuts, stop=stop, keep_stop=keep_stop) == ([("text", expected)] * bool(expected), matched)


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nEND? a\n\nb\n</think>\n\nSo.END x", False, [("thinking", "END? a\n\nb"), ("text", "So.")]),
        ("\n<think>\n\n</think>\n\nSo.", False, [("text", "So.")]),
        ("Hm <think>\n</think>So.", True, [("thinking", "Hm <think>"), ("text", "So.")]),
        (" Write <think> </think>", False, [("text", " Write <think> </think>")]),
        ("<think>Cut short </thi", False, [("thinking", "Cut short </thi")]),
        (" <thin", False, [("text", " <thin")]),
        (f"<think>{CALL}</think>{CALL}", False, [("thinking", CALL), ("weather", ARGUMENTS)]),
    ],
)
def test_reasoning_is_apart_from_stops_and_calls(text, opened, expected):
    assert parse(text, opened=opened, stop=("END",), format=HERMES)[0] == expected


def test_the_codec_knows_when_a_reply_starts_in_reasoning(codec_of):
    def blocks(codec, conversation, text):
        return read(open_reader(codec, conversation), codec.tokenizer.encode(text))

    codec, question, split = codec_of("reasoner"), user("<think>"), [("thinking", "a"), ("text", "b")]
    assert blocks(codec, chat(question), "a</think>b") == split
    assert blocks(codec, chat(question, assistant("<think>So"), prefill=True), "a</think>b") == split
    assert blocks(codec, chat(question, template_options={"think": False}), "a</think>b") == [("text", "a</think>b")]
    assert blocks(codec_of("chatml"), chat(question), "<think>a</think>b") == split
    for codec, conversation in [(codec_of("chatml", "untagged"), chat(question)), (codec_of("chatml"), None)]:
        assert blocks(codec, conversation, "<think>a</think>b") == [("text", "<think>a</think>b")]


@pytest.mark.parametrize("vouched", [False, True])
@pytest.mark.parametrize(
    ("text", "format", "expected"),
    [
        (f"Sure. \n{CALL}", HERMES, [("text", "Sure."), ("weather", ARGUMENTS)]),
        (f"\n{CALL}\n{CALL}\n", HERMES, [("weather", ARGUMENTS)] * 2),
        (f"{CALL}\nDone. ", HERMES, [("weather", ARGUMENTS), ("text", "Done. ")]),
        (f"<tool_call>{BODY}<tool_call>{BODY}\n</tool_", HERMES, [("weather", ARGUMENTS)] * 2),
        (f"<tool_call>{BODY}<tool", HERMES, [("weather", ARGUMENTS), ("text", "<tool")]),
        ('<tool_call>{"arguments": {"z":1,"a":2}, "name": "clock"}', HERMES, [("clock", '{"z": 1, "a": 2}')]),
        ('<tool_call>{"name": "clock", "arguments": "{\\"a\\": 1}"}', HERMES, [("clock", '{"a": 1}')]),
        ('<tool_call>{"name": "clock"}</tool_call>', HERMES, [("clock", "{}")]),
        (f"<tool_call>oops\n{CALL}", HERMES, [("text", "<tool_call>oops"), ("weather", ARGUMENTS)]),
        (' {"name": "clock", "parameters": {}}; ' + BODY, BARE, [("clock", "{}"), ("weather", ARGUMENTS)]),
    ],
)
def test_calls(text, format, vouched, expected):
    assert parse(text, format=format, vouched=vouched)[0] == expected


@pytest.mark.parametrize(
    ("text", "format"),
    [
        ("a < b <tool_cal \n", HERMES),
        ("Use <tool_call> tags.", HERMES),
        (CALL[:50], HERMES),
        (CALL.replace("weather", "unknown"), HERMES),
        (CALL.replace("]}}}", "]}}"), HERMES),
        (CALL.replace("[1]", "[,]"), HERMES),
        (CALL.replace("[1]", "NaN"), HERMES),
        (CALL.replace("é", "\\ud83d"), HERMES),
        ('<tool_call>{"name": ["clock"], "arguments": {}}</tool_call>', HERMES),
        ('<tool_call>{"name": "clock", "arguments": [1]}</tool_call>', HERMES),
        pytest.param('<tool_call>{"arguments": {"a": ' + "[" * 2000 + "]" * 2000, HERMES, id="deep"),
        ('{"name": "clock"}', BARE),
        ('{"name": "Bob", "parameters": {}} and so on', BARE),
        (f"For example {BODY}", BARE),
    ],
)
def test_what_is_no_call_comes_back_unchanged(text, format):
    assert parse(text, format=format)[0] == [("text", text)]


FRAGMENTS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<", "</t", "\n", " ", ";", "é", "END", "E"]
FRAGMENTS += ['{"name": "clock", "arguments": {', "{", "}", "}}", '"', "\\", '"a": 1', BODY, CALL]


@settings(max_examples=400)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    cuts=st.lists(st.integers(0, 150), max_size=30),
    format=st.sampled_from([HERMES, BARE]),
    vouched=st.booleans(),
    opened=st.sampled_from([None, None, False, True]),
    stop=st.sampled_from([(), ("END", "\n;")]),
)
def test_streamed_equals_unstreamed(text, cuts, format, vouched, opened, stop):
    options = {"format": format, "vouched": vouched, "opened": opened, "stop": stop}
    blocks, matched = parse(text, **options)
    assert parse(text, cuts, **options) == (blocks, matched)
    calls = [content for kind, content in blocks if kind not in ("text", "thinking")]
    if not vouched:
        assert all(isinstance(json.loads(arguments), dict) for arguments in calls)
    if not calls and opened is None and not matched:
        assert "".join(content for _, content in blocks) == text


@settings(max_examples=200)
@given(
    text=st.lists(st.sampled_from([*FRAGMENTS, "🙂", "ok"]), max_size=10).map("".join),
    cuts=st.sets(st.integers(1, 150), max_size=40),
    format=st.sampled_from([None, HERMES, BARE]),
    vouched=st.booleans(),
    opened=st.sampled_from([None, None, False, True]),
    stop=st.sampled_from([(), ("END", "\n;", "ko")]),
    keep_stop=st.booleans(),
)
def test_the_aligned_tokens_spell_the_text(text, cuts, format, vouched, opened, stop, keep_stop):
    data = text.encode()
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)]) if data[start:end]]
    reader = reader_of(pieces, format=format, vouched=vouched, opened=opened, stop=stop, keep_stop=keep_stop)
    aligner = reader.aligner()
    said = ""
    found = []
    for token in [*range(len(pieces)), None]:
        deltas = reader.flush() if token is None else reader.push(token)
        more = "".join(delta.text for delta in deltas if type(delta) is TextDelta)
        said += more
        found += aligner.feed([] if token is None else [token], more, final=token is None)
        assert said.encode().startswith(b"".join(each.piece for each in found))  # none comes ahead of its text
    assert found == reader.aligner().feed(range(len(pieces)), said, final=True)

    spelt = b""
    for each in found:
        assert each.text_offset == len(spelt.decode(errors="ignore"))
        spelt += each.piece
    assert spelt == said.encode()


def test_of_equal_tokens_the_aligned_one_is_that_of_the_text():
    pieces = [b"<think>", b"a", b"</think>", b"a", b"\n", CALL.encode(), b"\n", b"a", b"END", b"a"]
    reader = reader_of(pieces, opened=False, format=HERMES, stop=("END",))
    read(reader, range(len(pieces)))
    assert reader.aligner().feed(range(len(pieces)), "aa", final=True) == [(3, b"a", 0), (7, b"a", 1)]


@pytest.mark.parametrize(
    ("tail", "pieces", "expected"),
    [
        ([], [b" a", b" b"], [(0, b"a", 0), (1, b" b", 1)]),  # SentencePiece's first space
        ([b"\xf0\x9f"], [b"\x99", b"\x82a"], [(1, b"a", 0)]),  # the rest of the prompt's last character
        ([], [b"\xff", b"", b"\xc3"], [(0, b"\xff", 0), (1, b"", 1), (2, b"\xc3", 1)]),  # each bad byte is a U+FFFD
    ],
)
def test_alignment_follows_the_detokenizer(tail, pieces, expected):
    vocabulary = SimpleNamespace(piece=(pieces + tail).__getitem__, pads_first_word=True)
    detokenizer = Detokenizer(vocabulary, [-1] * len(tail), (), {}, starts_text=not tail)
    reader = ReplyReader(detokenizer, None, None, (), False)
    [(_, text)] = read(reader, range(len(pieces)))
    assert reader.aligner().feed(range(len(pieces)), text, final=True) == expected


def test_a_forced_calls_arguments_stream_as_they_come(codec_of):
    codec = codec_of("hermes")
    reader = open_reader(codec, chat(user("U"), tools=(WEATHER,), tool_choice="required"))
    tokens = codec.tokenizer.encode('<tool_call>\n{"name": "weather", "arguments": {"zone": "no')
    deltas = [delta for token in tokens for delta in reader.push(token)]
    assert deltas[:2] == [CallStart("weather"), CallDelta("{")]
    assert joined(deltas) == [("weather", '{"zone": "no')]
    assert reader.flush() == []


def test_the_codec_reads_calls_only_where_they_may_be(codec_of):
    def blocks(template, text, fields, **options):
        codec = codec_of(template)
        return read(open_reader(codec, chat(user("U"), **fields), **options), codec.tokenizer.encode(text)[1:])

    tools = {"tools": (WEATHER, CLOCK)}
    assert blocks("chatml", CALL, tools) == [("weather", ARGUMENTS)]
    assert blocks("bare_json", f"<|python_tag|>{BODY}", tools, skip_special_tokens=False) == [("weather", ARGUMENTS)]
    assert blocks("chatml", CALL, {}) == blocks("chatml", CALL, tools | {"tool_choice": "none"}) == [("text", CALL)]
    assert blocks("chatml", f'"{CALL}"', tools, constrained=True) == [("text", f'"{CALL}"')]
