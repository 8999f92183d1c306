"""Models of every call format, and a client that sends their replies back."""

import json
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer
from msgspec.structs import replace
from tokenizers import Tokenizer

from runtime.prompt.calls.format import Call
from runtime.prompt.calls.formats import FORMATS
from runtime.prompt.calls.spelling import spellings
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import CallStart, Text, Thinking, ToolCall, ToolResult
from runtime.prompt.grammars.matching import compile_grammar, next_mask
from runtime.protocols.replies import call_id
from tests.support.prompts import TEMPLATES, assistant, joined, open_reader, shared_text, tokenizer_json, user

# One name for each row that --tool-call-parser can select under any template.
PARSER_NAMES = [names[0] for names, row in FORMATS.items() if not row[0].in_header]

_TAG = re.compile(r"<\|[^<>\s]+>|<[^<>\s]+\|>|<｜[^<>]+>|\[/?[A-Z_]+\]|</?(?:think|tool_call|arg_key|arg_value)>")  # noqa: RUF001


class Model(NamedTuple):
    codec: Codec
    vocabulary: LLTokenizer

    def said(self, text):
        """The tokens of a reply, in which a control string is a control token."""
        return self.codec.tokenizer.encode(text)[1:]

    def written(self, name, arguments):
        return self.codec._renderers["default"].dialect.calls.write([Call(name, arguments, "aB3dE6gH9")])

    def deltas(self, asked, tokens):
        reader = open_reader(self.codec, asked)
        return [delta for token in tokens for delta in reader.push(token)] + reader.flush()

    def blocks(self, asked, text):
        return joined(self.deltas(asked, self.said(text)))

    def accepts(self, asked, text):
        matcher = compile_grammar(self.codec.grammar(asked, None), self.vocabulary)
        return matcher.consume_tokens(self.said(text)) and matcher.is_accepting()

    def babble(self, asked, seed):
        """Random tokens among those that the grammar allows. The longer it gets, the more it prefers closing signs."""
        matcher = compile_grammar(self.codec.grammar(asked, None), self.vocabulary)
        rng, tokens = np.random.default_rng(seed), []
        closers = [
            self.said(text) for text in ('"', "]", "}", ")", ",", ":", '<|"|>', "</arg_value>", "\n</parameter>\n")
        ]
        plan = []
        for _ in range(5000):
            mask = next_mask(matcher, self.vocabulary, tokens[-1] if tokens else None)
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]
            if not plan and rng.random() < 0.3 + len(tokens) / 1000:
                possible = [each for each in closers if matcher.validate_tokens(each) == len(each)]
                plan = list(possible[rng.integers(len(possible))]) if possible else []
            plan = plan if plan and plan[0] in allowed else [int(rng.choice(allowed))]
            if plan[0] == self.vocabulary.eos_token:
                return tokens
            tokens.append(plan.pop(0))
        raise AssertionError(f"the reply runs on: {self.codec.tokenizer.decode(tokens)[:500]!r}")


@cache
def model_of(template, parser=None, *, has_tokens=True, reasoning=None):
    """`template` is one of the tests' own, or a path below the shared data. With `has_tokens`, tags are tokens."""
    source = TEMPLATES[template] if template in TEMPLATES else shared_text(f"{template}.jinja")
    backend = Tokenizer.from_str(tokenizer_json("untagged"))

    def load():
        with TemporaryDirectory() as name:
            config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
            Path(name, "tokenizer.json").write_text(backend.to_str())
            Path(name, "tokenizer_config.json").write_text(json.dumps(config))
            return Codec.load(Path(name), None, None, tool_call_parser=parser, reasoning_parser=reasoning)

    if has_tokens:
        own = load()._renderers["default"].dialect.calls
        framing = " ".join(each.framing for each in spellings(own)[: 1 + len(own.variants)])
        backend.add_special_tokens(sorted(set(_TAG.findall(f"{source} {framing}"))))
    return Model(load(), LLTokenizer(backend.to_str(), eos_token=backend.token_to_id("</s>")))


def answered(asked, deltas):
    """The next request of an agent that got these deltas."""
    starts = iter(delta for delta in deltas if isinstance(delta, CallStart))
    kinds = {"text": Text, "thinking": Thinking}
    blocks = [
        kinds[kind](text) if kind in kinds else ToolCall(call_id("call", next(starts)), kind, json.loads(text))
        for kind, text in joined(deltas)
    ]
    results = [ToolResult(block.id, ("ok",)) for block in blocks if isinstance(block, ToolCall)]
    return replace(asked, messages=(*asked.messages, assistant(*blocks), user(*results)))
