"""The masks of one request: what its grammar allows, less its bad words, within its allowed ids."""

import copy
import json
import math
from collections.abc import Iterator
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from runtime.core.grammar.bad_words import BadWords, Begun, mask_of
from runtime.errors import InvalidRequestError
from runtime.prompt.grammars.matching import compile_grammar, next_mask

# Where a grammar leaves this few tokens, each is checked for whether the grammar then forces a banned one.
_FEW_TOKENS = 256
_MAX_PROBES = 512  # for one mask; the tokens that are left then go unchecked
_MAX_DEPTH = 64


class Vocabulary(NamedTuple):
    tokenizer: LLTokenizer
    model_ids: int  # a bit for each id that the model can sample; a tokenizer may have more


class Rules:
    """A compiled `SamplingParams.grammar`, which its requests share."""

    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        given = json.loads(text)
        self.tokenizer = vocabulary.tokenizer
        self.model_ids = vocabulary.model_ids
        self.eos_ids = mask_of(self.tokenizer.eos_tokens)
        self.other_endings = mask_of(given.get("endings", ()))
        self.matcher = compile_grammar(text, self.tokenizer) if "grammars" in given else None
        self.bans = " and ".join(name for name in ("bad_words", "allowed_token_ids") if name in given)
        self._words = BadWords(given["bad_words"], self.tokenizer) if "bad_words" in given else None
        self._ids = mask_of(given["allowed_token_ids"]) if "allowed_token_ids" in given else self.model_ids

    def is_ending(self, token: int) -> bool:
        return bool((self.eos_ids | self.other_endings) >> token & 1)

    def after(self, begun: Begun, token: int) -> Begun:
        return self._words.after(begun, token) if self._words else begun

    def unbanned(self, begun: Begun) -> int:
        return self._ids & ~self._words.banned(begun) if self._words else self._ids


class Guide:
    """Where one request is in its `Rules`, and so which tokens may come next."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._matcher = rules.matcher.deep_copy() if rules.matcher else None
        self._begun: Begun = frozenset()
        self._allowed = 0  # the last mask

    def copy(self) -> "Guide":
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy() if self._matcher else None
        return other

    def next_mask(self, token: int | None) -> bytes:
        """Take in the token that was sampled, if any, and say which may follow."""
        self._allowed = self._allowed_after(token)
        return self.mask

    @property
    def mask(self) -> bytes:
        num_bytes = 4 * math.ceil(self._rules.tokenizer.vocab_size / 32)  # as long as llguidance's
        return self._allowed.to_bytes(num_bytes, "little")

    @property
    def has_few_choices(self) -> bool:
        return self._allowed.bit_count() <= _FEW_TOKENS

    def allows(self, token: int) -> bool:
        return bool(self._allowed >> token & 1)

    def is_ending(self, token: int) -> bool:
        return self._rules.is_ending(token)

    def forced_token(self) -> int | None:
        """The only token allowed, if there is just one. In forced text that holds for all tokens but the last."""
        return self._allowed.bit_length() - 1 if self._allowed.bit_count() == 1 else None

    def likely_token(self) -> int | None:
        """Where text is forced and several tokens fit it: the longest that adds nothing to it."""
        if not (self._matcher and self.has_few_choices):
            return None
        text = self._matcher.deep_copy().compute_ff_bytes()  # on a copy, since it moves the parser on
        if not text:
            return None
        pieces = {self._rules.tokenizer.decode_bytes([token]): token for token in _tokens_of(self._allowed)}
        fitting = [piece for piece in pieces if piece and text.startswith(piece)]
        return pieces[max(fitting, key=len)] if fitting else None

    def _allowed_after(self, token: int | None) -> int:
        rules = self._rules
        offered = rules.model_ids
        if self._matcher:
            # A reply goes on after an ending token only under `ignore_eos`, and the grammar is then where it was.
            stays = token is not None and rules.is_ending(token) and self._matcher.is_accepting()
            offered &= int.from_bytes(next_mask(self._matcher, rules.tokenizer, None if stays else token), "little")
            if self._matcher.is_accepting():
                offered |= rules.other_endings
            if not offered:
                raise InvalidRequestError("the grammar needs a token that this model cannot generate")
            if not rules.bans:
                return offered
        if token is not None:
            self._begun = rules.after(self._begun, token)
        allowed = offered & rules.unbanned(self._begun)
        if self._matcher and 1 < allowed.bit_count() <= _FEW_TOKENS:
            allowed = _Lookahead(rules, self._matcher).without_dead_ends(allowed, self._begun)
        if self._matcher and not allowed:
            allowed = offered & rules.eos_ids  # what is complete may end, though EOS is not among the allowed ids
        if not allowed:
            within = " within its format" if self._matcher else ""
            raise InvalidRequestError(f"{rules.bans}: no token is left to go on with the reply{within}; ban less")
        return allowed


class _Lookahead:
    """Finds the tokens after which a grammar would force a bad word.

    If the choices are "cat" and "dog", and "cat" is banned, the reply must not begin with "c".
    """

    def __init__(self, rules: Rules, matcher: LLMatcher) -> None:
        self._rules = rules
        self._matcher = matcher.deep_copy()
        self._probes_left = _MAX_PROBES

    def without_dead_ends(self, allowed: int, begun: Begun) -> int:
        return mask_of(token for token in _tokens_of(allowed) if self._may_take(token, begun))

    def _may_take(self, token: int, begun: Begun, depth: int = 0) -> bool:
        if self._probes_left <= 0 or depth == _MAX_DEPTH or self._rules.is_ending(token):
            return True
        self._probes_left -= 1
        self._matcher.consume_token(token)
        goes_on = self._goes_on(self._rules.after(begun, token), depth + 1)
        if not self._matcher.rollback(1):  # not every grammar can
            self._probes_left = 0
            return True
        return goes_on

    def _goes_on(self, begun: Begun, depth: int) -> bool:
        matcher = self._matcher
        if matcher.is_accepting() or not (begun or matcher.compute_ff_bytes()):
            return True
        allowed = int.from_bytes(matcher.compute_bitmask(), "little") & self._rules.unbanned(begun)
        if allowed.bit_count() > _FEW_TOKENS:
            return True
        return any(self._may_take(token, begun, depth) for token in _tokens_of(allowed))


def _tokens_of(mask: int) -> Iterator[int]:
    while mask:
        token = mask.bit_length() - 1
        mask ^= 1 << token
        yield token
