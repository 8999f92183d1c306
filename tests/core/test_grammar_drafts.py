"""Drafts under a grammar: each mask is the one that a guide gives which takes in a token at a time."""

import random
import threading
import time
from contextlib import suppress

import pytest

from runtime.core.grammar import worker
from runtime.core.grammar.guide import Guide, Rules, Vocabulary
from runtime.core.grammar.messages import Questions
from runtime.drafting.draft import NO_DRAFT, Draft
from runtime.errors import InvalidRequestError
from runtime.prompt.conversation import Constraint
from runtime.prompt.grammars.constraints import with_bans, with_endings
from runtime.scheduling.masks import NextMask
from tests.support.calls import model_of
from tests.support.driver import grammar_of
from tests.support.prompts import CLOCK, WEATHER, chat, user

SEEDS = 3
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "weather": {"enum": [1, "one two", None]}},
    "required": ["city", "weather"],
}


def reply(template, constraint=None, has_tokens=True, **fields):
    model = model_of(template, has_tokens=has_tokens)
    return model.codec.grammar(chat(user("U"), **fields), constraint), model.vocabulary


def alone(grammar):
    return grammar, model_of("hermes").vocabulary


def ids(text):
    return [token for sign in text for token in model_of("hermes").vocabulary.greedy_tokenize(sign)]


GRAMMARS = {
    "schema": lambda: alone(grammar_of("json_schema", SCHEMA)),
    "may-end": lambda: alone(with_endings(grammar_of("regex", "(one|two)( three)*"), ids("!"))),
    "spelt-control": lambda: alone(grammar_of("regex", "a</s>[b-z]{9}<tool_call>")),
    "dead-end": lambda: alone(grammar_of("ebnf", 'start: /[a-c]+/ ("!" | "xy" dead)\ndead: dead "c"')),
    "no-rollback": lambda: alone(
        with_bans(grammar_of("ebnf", 'start: "#" a "z"\na[max_tokens=12]: /[a-k]{0,20}/'), ["ab"], [])
    ),
    "bad-words": lambda: alone(with_bans(grammar_of("regex", "([xy ]{5}cat|cow|dog)+"), ["xx", "y y", "cow"], [])),
    "only-bans": lambda: alone(with_bans(None, ["ab", "ca", "cb"], ids("abc"))),
    "forced-call": lambda: reply("hermes", tools=(WEATHER, CLOCK), tool_choice="required"),
    "reasoning": lambda: reply("reasoner", Constraint("regex", "one|three"), thinking_budget=5),
    "untagged": lambda: reply("reasoner", Constraint("regex", "one|three"), has_tokens=False, thinking_budget=5),
}


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(worker, "_set_timer", lambda limit_s: None)  # its signal would end the tests
    monkeypatch.setattr(worker, "DRAFTS_LIMIT_S", 60)
    monkeypatch.setattr(worker, "_peak_bytes", lambda: 0)


class Request:
    """Asks a grammar's process, which here is this one."""

    def __init__(self, grammar, tokenizer):
        vocabulary = Vocabulary(tokenizer, (1 << tokenizer.vocab_size) - 1)
        self.rules = Rules(grammar, vocabulary)
        self.matchers = worker._Matchers(vocabulary, grammar)

    def ask(self, order=None):
        answers = self.matchers.answer(Questions(None, {0: order}, []))
        assert not answers.errors
        return answers.masks.get(0) or answers.refusals[0]

    def plain_masks(self, tokens):
        """The first, and one after each token. If the grammar fails, the reason is the last."""
        guide = Guide(self.rules)
        masks = []
        try:
            masks += map(guide.next_mask, [None, *tokens])
        except InvalidRequestError as error:
            masks.append(str(error))
        return masks

    def random_reply(self, rng, length):
        """Each token, with another that was allowed in its place. It goes on after EOS, as under `ignore_eos`."""
        guide = Guide(self.rules)
        tokens, others = [None], []
        with suppress(InvalidRequestError):
            for _ in range(length):
                token, other = rng.choices(tokens_of(guide.next_mask(tokens[-1])), k=2)
                tokens.append(token)
                others.append(other)
        return tokens[1:], others


def tokens_of(mask):
    return [token for token, bit in enumerate(reversed(f"{int.from_bytes(mask, 'little'):b}")) if bit == "1"]


def sure(tokens):
    return Draft(tokens, [1.0] * len(tokens))


@pytest.mark.parametrize("name", GRAMMARS)
def test_every_mask_of_a_draft_is_that_of_plain_decoding(name):
    request = Request(*GRAMMARS[name]())
    num_kept = num_dropped = 0
    for seed in range(SEEDS):
        rng = random.Random(seed)
        tokens, others = request.random_reply(rng, 24)
        masked, done = request.ask(), 0
        while done < len(tokens):
            draft = masked.draft.tokens
            assert masked.masks == request.plain_masks(tokens[:done] + draft)[done:]
            assert all(token in tokens_of(mask) for token, mask in zip(draft, masked.masks, strict=False))
            assert not any(map(request.rules.is_ending, draft))

            checked = draft[: rng.choice([1, 9, 9, 9])]  # the scheduler may take less than all
            num_agreed = max(end for end in range(len(checked) + 1) if checked[:end] == tokens[done : done + end])
            num_kept += num_agreed
            num_dropped += len(checked) - num_agreed
            kept = tokens[done : done + num_agreed + 1]
            done += len(kept)

            guess = [rng.choices([*pair, 7], [6, 3, 1])[0] for pair in zip(tokens[done:], others[done:], strict=True)]
            most = rng.randrange(9)
            masked = request.ask(NextMask(0, kept, sure(guess[: rng.randrange(12)]), most))
            if isinstance(masked, str):
                assert (done, masked) == (len(tokens), request.plain_masks(tokens)[-1])
            else:
                assert len(masked.draft.tokens) == len(masked.draft.chances) <= most
    assert num_kept and num_dropped


def drafted(pattern, guess=NO_DRAFT, most=20):
    """After the pattern's first sign."""
    request = Request(*alone(grammar_of("regex", pattern)))
    request.ask()
    draft = request.ask(NextMask(0, ids(pattern[0]), guess, most)).draft
    return request.rules.tokenizer.decode_str(draft.tokens), draft.chances


def test_a_draft_has_the_forced_tokens_and_the_guess_while_that_agrees_and_is_allowed():
    pattern = "#~[0-9][0-9]%[0-9]!"
    assert drafted(pattern) == ("~", [1])
    assert drafted(pattern, Draft(ids("~12%3"), [0.5, 0.25, 0.125, 0.1, 0.05])) == (
        "~12%3!",
        [1, 0.5, 0.25, 0.25, 0.125, 0.125],
    )
    assert drafted(pattern, sure(ids("~12%3")), most=2)[0] == "~1"
    assert drafted(pattern, sure(ids("~1x%3")))[0] == "~1"
    assert drafted(pattern, sure(ids("~12&3")))[0] == "~12%"


def test_the_last_token_of_forced_text_is_drafted_though_a_longer_one_fits_too():
    text, chances = drafted("#~ the[a-z]*")
    assert text == "~ the"
    assert 0.5 < chances[-1] < 1


def test_a_guess_into_a_dead_end_is_cut_and_the_request_goes_on():
    request = Request(*GRAMMARS["dead-end"]())
    request.ask()
    draft = request.ask(NextMask(0, ids("a"), sure(ids("bxy")), 8)).draft
    assert isinstance(request.plain_masks(ids("abxy"))[-1], str)
    assert draft.tokens[:1] == ids("b") and len(draft.tokens) < 3
    assert request.ask(NextMask(0, ids("b!"))).masks == request.plain_masks(ids("ab!"))[-1:]


def test_a_mask_that_never_comes_ends_the_draft_and_holds_up_no_later_mask(monkeypatch):
    request = Request(*alone(grammar_of("regex", "[0-9]+")))
    one, two, slow = ids("123")
    is_over = threading.Event()
    next_mask = Guide.next_mask

    def spinning(guide, token):
        while token == slow and not is_over.is_set():
            time.sleep(0)
        return next_mask(guide, token)

    monkeypatch.setattr(Guide, "next_mask", spinning)
    monkeypatch.setattr(worker, "DRAFTS_LIMIT_S", 0.1)
    request.ask()
    try:
        assert request.ask(NextMask(0, [one], sure([two, slow, one]), 8)).draft.tokens == [two]
        assert request.ask(NextMask(0, [two, one], sure([two]), 8)).masks == request.plain_masks([one, two, one])[-1:]
    finally:
        is_over.set()
    request.matchers._walker._last.result()
    assert request.ask(NextMask(0, [one], sure([two]), 8)).draft.tokens == [two]
