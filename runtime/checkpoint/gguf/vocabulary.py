"""What a GGUF file says of its tokens: their texts, their types, and which of them end a turn.

Converters have marked the same token in several ways over the years, so the stated types are corrected here.
"""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Literal, Self

import msgspec

from runtime.errors import ConfigError

_PREFIX = "tokenizer.ggml."
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # unless the file says otherwise
_PADDING = re.compile(r"\[PAD\d+\]|")  # what converters put at an id that has no token
_BARRED_TAG = re.compile(r"<\|.+>|<.+\|>")  # special in the model's own tokenizer, as Gemma 4's <|channel> is
_TAG = re.compile(r"<.+>|\[.+\]")

# A file names at most three tokens that end a turn, and often only one. The others are known by their text.
_END_TEXTS = frozenset(
    [
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<end_of_utterance>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>"),  # Llama
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
        *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>"),  # gpt-oss and Solar
        *("<EOT>", "[EOT]", "[EOS]", "<|observation|>", "<\uff5cend▁of▁sentence\uff5c>"),
    ]
)


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # found in the text as it stands, before any split or merge
    UNUSED = 5
    BYTE = 6


class Vocabulary(msgspec.Struct):
    """The keys under `tokenizer.ggml`."""

    model: str = "none"
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []

    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    mask_token_id: int | None = None

    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    prepend_scheme: Literal["always", "first", "never"] | None = msgspec.field(
        default=None, name="metaspace.prepend_scheme"
    )
    nfc: bool = msgspec.field(default=False, name="normalizer.nfc")
    lowercase: bool = msgspec.field(default=False, name="normalizer.lowercase")
    strip_accents: bool = msgspec.field(default=False, name="normalizer.strip_accents")

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> Self:
        values = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
        if values.get("model") == "llama":
            values = _SENTENCEPIECE_IDS | values
        try:
            self = msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise damaged(str(error).replace("$.", _PREFIX)) from None
        for name, array in ("token_type", self.token_type), ("scores", self.scores):
            if 0 < len(array) < len(self.tokens):
                raise damaged(f"{_PREFIX}{name} has {len(array):,} entries for {len(self.tokens):,} tokens")
        return self

    def text_of(self, id: int | None) -> str | None:
        """Some files state an id such as -1 for a token that the model does not have."""
        return self.tokens[id] if id is not None and 0 <= id < len(self.tokens) else None

    def named_tokens(self) -> dict[str, str]:
        """For templates. A name would make a token special, so a word that doubles as padding gets none."""
        ids = {
            "bos_token": self.bos_token_id,
            "eos_token": self.eos_token_id,
            "unk_token": self.unknown_token_id,
            "pad_token": self.padding_token_id,
            "mask_token": self.mask_token_id,
        }
        named = {}
        for name, id in ids.items():
            text = self.text_of(id)
            if id is None or text is None or _PADDING.fullmatch(text):
                continue
            if self._stated_type(id) == TokenType.CONTROL or _TAG.fullmatch(text):
                named[name] = text
        return named

    def end_ids(self) -> list[int]:
        found = {text: id for id, text in enumerate(self.tokens) if self._is_end(id, text)}
        stated = self.eos_token_id, self.eot_token_id, self.eom_token_id
        ids = {id for id in (*stated, *found.values()) if id is not None and id >= 0}
        if "<|end|>" in found and ("<|return|>" in found or "<|flush|>" in found):
            ids.remove(found["<|end|>"])  # it ends one message of the reply, such as the reasoning
        return sorted(ids)

    def types(self) -> list[int]:
        """The corrected type of each token. Every special token is CONTROL, and none is UNKNOWN."""
        named = set(self.named_tokens().values())
        types = []
        for id, text in enumerate(self.tokens):
            type = self._stated_type(id)
            is_barred = type == TokenType.USER_DEFINED and _BARRED_TAG.fullmatch(text)
            if not text or (type != TokenType.NORMAL and _PADDING.fullmatch(text)):
                type = TokenType.UNUSED
            elif type == TokenType.UNKNOWN or is_barred or text in named or self._is_end(id, text):
                type = TokenType.CONTROL
            types.append(type)
        return types

    def _stated_type(self, id: int) -> int:
        return self.token_type[id] if self.token_type else TokenType.NORMAL

    def _is_end(self, id: int, text: str) -> bool:
        if text == "</s>":  # To Qwen and Gemma it is only HTML. Phi-3 has SentencePiece's, but gives it another type.
            return self._stated_type(id) == TokenType.CONTROL or id == _SENTENCEPIECE_IDS["eos_token_id"]
        return text in _END_TEXTS


def damaged(why: str) -> ConfigError:
    return ConfigError(f"the GGUF file's tokenizer is damaged: {why}. Download the file again, or convert it anew")
