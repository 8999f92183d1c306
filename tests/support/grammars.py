"""Runs the grammars of replies on the small tokenizers."""

import json
from functools import cache

import numpy as np
import pytest
from llguidance import LLTokenizer

from runtime.prompt.grammars.matching import compile_grammar, next_mask
from tests.support.prompts import tokenizer_json


@cache
def vocabulary(kind):
    eos = next(each["id"] for each in json.loads(tokenizer_json(kind))["added_tokens"] if each["content"] == "</s>")
    return LLTokenizer(tokenizer_json(kind), eos_token=eos)


def babble(grammar, kind, seed):
    """The tokens of a model that picks at random among those allowed."""
    rng, matcher, tokens = np.random.default_rng(seed), compile_grammar(grammar, vocabulary(kind)), []
    for _ in range(1000):
        mask = next_mask(matcher, vocabulary(kind), tokens[-1] if tokens else None)
        token = int(rng.choice(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0]))
        if token == vocabulary(kind).eos_token:
            return tokens
        tokens.append(token)
    pytest.fail("the grammar let the reply run on")


def accepts(codec, kind, grammar, text):
    matcher = compile_grammar(grammar, vocabulary(kind))
    return matcher.consume_tokens(codec.tokenizer.encode(text)[1:]) and matcher.is_accepting()
