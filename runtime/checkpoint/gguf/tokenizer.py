"""Rebuilds a model's tokenizer files, in the format of `transformers`, from a GGUF file's metadata.

No merge leads to a special or user-defined token, so a caller's text cannot become one by being spelt out.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any, TypeAlias

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from runtime.checkpoint.gguf.pretokenizers import PRE_TOKENIZERS
from runtime.checkpoint.gguf.vocabulary import TokenType, Vocabulary, damaged
from runtime.errors import ConfigError

_Merges: TypeAlias = list[tuple[str, str]]  # the first is applied first

_SAMPLING = "general.sampling."
_SAMPLING_NAMES = {  # those that transformers has other names for
    "temp": "temperature",
    "typ_p": "typical_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_freq": "frequency_penalty",
    "penalty_present": "presence_penalty",
}
_TEMPLATE = "tokenizer.chat_template"
_ADDED_TYPES = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED
_SPACE = "▁"  # as SentencePiece spells it
_PHI_3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The text of each file by its name, `generation_files` included. With no vocabulary there is no tokenizer.json."""
    vocabulary = Vocabulary.read(metadata)
    files = generation_files(metadata)
    files["tokenizer_config.json"] = json.dumps(vocabulary.named_tokens())
    if vocabulary.model not in ("none", "no_vocab"):
        _refuse_unknown(vocabulary)
        tokenizer = _Builder(vocabulary).build(strips_after_tokens=_is_phi_3(metadata, vocabulary))
        files["tokenizer.json"] = tokenizer.to_str()
    return files


def generation_files(metadata: Mapping[str, Any]) -> dict[str, str]:
    """End tokens, sampling defaults and chat templates, which hold even if the tokenizer comes from elsewhere."""
    sampling = {key.removeprefix(_SAMPLING): value for key, value in metadata.items() if key.startswith(_SAMPLING)}
    generation = {_SAMPLING_NAMES.get(name, name): value for name, value in sampling.items()}
    files = {"generation_config.json": json.dumps(generation | {"eos_token_id": Vocabulary.read(metadata).end_ids()})}
    templates = {}
    for key, source in metadata.items():
        if source and (key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")):
            if not isinstance(source, str):
                raise damaged(f"{key} is not a text")
            templates[key.removeprefix(_TEMPLATE).removeprefix(".") or "default"] = source
    if templates:
        files["chat_template.json"] = json.dumps({"chat_template": templates})
    return files


def _refuse_unknown(vocabulary: Vocabulary) -> None:
    if vocabulary.model not in ("llama", "gpt2", "gemma4"):
        raise _refusal(f"tokenizer model {vocabulary.model!r} is not supported")
    if vocabulary.pre not in ("default", "gemma4", *PRE_TOKENIZERS):
        raise _refusal(f"pre-tokenizer {vocabulary.pre!r} is not supported")
    if vocabulary.model == "gpt2" and vocabulary.pre == "default":
        raise _refusal("pre-tokenizer is missing or 'default', which does not tell how the model splits its text")
    if vocabulary.lowercase or vocabulary.strip_accents:
        raise _refusal("tokenizer drops capitals or accents, which is not supported")
    if not vocabulary.tokens:
        raise _refusal("tokenizer has no tokens")


def _refusal(what: str) -> ConfigError:
    return ConfigError(
        f"the GGUF file's {what}; give --tokenizer-path the Hugging Face name or the folder of the original model"
    )


def _is_phi_3(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> bool:
    """Its tokens swallow the white space after them, which GGUF has no key for. Some copies are converted to Llama."""
    names = f"{metadata.get('general.architecture')} {metadata.get('general.name')}".lower()
    return vocabulary.model == "llama" and ("phi3" in names or "phi-3" in names)


class _Builder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        types = vocabulary.types()
        while types and types[-1] == TokenType.UNUSED:  # these only pad the model's matrices, and have no text
            types.pop()
        texts = [text or f"[PAD{id}]" for id, text in enumerate(vocabulary.tokens[: len(types)])]
        self._ids = {text: id for id, text in enumerate(texts)}
        if len(self._ids) < len(texts):
            [(repeated, _)] = Counter(texts).most_common(1)
            raise _refusal(f"tokenizer has the token {repeated!r} more than once")
        self._added = {text: type for text, type in zip(texts, types, strict=True) if type in _ADDED_TYPES}
        # Some files have runs of spaces as user-defined tokens in SentencePiece's spelling, which only merges find.
        self._mergeable = {text for text in texts if text not in self._added or _is_spaces(text)}

    def build(self, *, strips_after_tokens: bool) -> Tokenizer:
        vocabulary = self._vocabulary
        if vocabulary.model == "llama":
            scheme = (vocabulary.prepend_scheme or "always") if vocabulary.add_space_prefix else "never"
            tokenizer = self._sentencepiece(self._merges_from_scores(), scheme)
            adds_bos = vocabulary.add_bos_token is not False
        elif "gemma4" in (vocabulary.model, vocabulary.pre):
            tokenizer = self._sentencepiece(self._stated_merges(), vocabulary.prepend_scheme or "never")
            adds_bos = True  # early files deny it, but the model needs it
        else:
            tokenizer = self._byte_level()
            usual = PRE_TOKENIZERS[vocabulary.pre].adds_bos
            adds_bos = usual if vocabulary.add_bos_token is None else vocabulary.add_bos_token
        self._add_tokens(tokenizer, strips_after_tokens)
        self._frame_prompts(tokenizer, adds_bos)
        return tokenizer

    def _byte_level(self) -> Tokenizer:
        pre_tokenizer = PRE_TOKENIZERS[self._vocabulary.pre]
        # The added tokens at the end get their ids by order. In the model, `ignore_merges` would find them in text.
        num_words = max((self._ids[text] for text in self._mergeable), default=-1) + 1
        words = dict(islice(self._ids.items(), num_words))
        tokenizer = Tokenizer(models.BPE(words, self._stated_merges(), ignore_merges=pre_tokenizer.ignore_merges))
        if self._vocabulary.nfc:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self, merges: _Merges, scheme: str) -> Tokenizer:
        """`scheme` says where a space is put ahead of the text: also after each control token, first only, or never."""
        unknown = self._vocabulary.named_tokens().get("unk_token")
        tokenizer = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        normalizing: list[normalizers.Normalizer] = [normalizers.NFC()] if self._vocabulary.nfc else []
        decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if scheme == "always":
            normalizing.append(normalizers.Prepend(_SPACE))
        if scheme == "first":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
        if scheme != "never":
            decoding.append(decoders.Strip(" ", 1, 0))
        tokenizer.normalizer = normalizers.Sequence([*normalizing, normalizers.Replace(" ", _SPACE)])
        tokenizer.decoder = decoders.Sequence(decoding)
        return tokenizer

    def _stated_merges(self) -> _Merges:
        if not self._vocabulary.merges:
            raise _refusal("tokenizer has no merges")
        merges = []
        for merge in self._vocabulary.merges:
            left, _, right = merge.partition(" ")
            if self._can_merge(left, right):
                merges.append((left, right))
        return merges

    def _merges_from_scores(self) -> _Merges:
        """SentencePiece joins whichever two neighbours make the token with the best score."""
        scores = self._scores()
        lengths = set(map(len, self._ids))  # they spare a very long token most of its cuts
        merges = []
        for text in self._ids:
            for cut in range(1, len(text)):
                if cut in lengths and self._can_merge(text[:cut], text[cut:]):
                    merges.append((text[:cut], text[cut:]))
        # Among equal scores it takes the leftmost pair, so a run of spaces grows from its start. Ranks know no
        # positions, but the longest left half has the same effect.
        merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
        return merges

    def _scores(self) -> dict[str, float]:
        """A file that was converted from a tokenizer.json has lost them, but the ids are still in their order."""
        stated = dict(zip(self._ids, self._vocabulary.scores, strict=False))
        if len(set(stated.values())) > 1:
            return stated
        return {text: -math.inf if _is_spaces(text) else -id for text, id in self._ids.items()}

    def _can_merge(self, left: str, right: str) -> bool:
        return left in self._mergeable and right in self._mergeable and left + right in self._mergeable

    def _add_tokens(self, tokenizer: Tokenizer, strips_after_tokens: bool) -> None:
        """An unused token amid the others is made special, since the ids must have no gap and it must not be text."""
        added = []
        for text, type in self._added.items():
            strips = strips_after_tokens and text not in _PHI_3_KEEPS_SPACE
            added.append(AddedToken(text, special=type != TokenType.USER_DEFINED, normalized=False, rstrip=strips))
        tokenizer.add_tokens(added)

    def _frame_prompts(self, tokenizer: Tokenizer, adds_bos: bool) -> None:
        vocabulary = self._vocabulary
        opening = [self._framing_token("bos", vocabulary.bos_token_id)] if adds_bos else []
        closing = [self._framing_token("eos", vocabulary.eos_token_id)] if vocabulary.add_eos_token else []
        if opening or closing:
            pieces = [token["id"] for token in opening] + ["$A"] + [token["id"] for token in closing]
            tokenizer.post_processor = processors.TemplateProcessing(pieces, special_tokens=opening + closing)

    def _framing_token(self, name: str, id: int | None) -> dict[str, Any]:
        text = self._vocabulary.text_of(id)
        if text is None:
            raise _refusal(f"tokenizer adds a token to each prompt, but has no valid {name}_token_id")
        return {"id": name, "ids": [id], "tokens": [text]}


def _is_spaces(text: str) -> bool:
    return not text.strip(_SPACE)
