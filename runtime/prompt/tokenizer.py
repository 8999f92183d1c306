"""Turns text into token ids, and ids into bytes.

Control tokens are split off here and not by the `tokenizers` library, which is only ever given text to treat as text.
The runs between control tokens are tokenized independently, as that library does it, so the ids are the same.
tokenizer.json is followed as it stands, whatever class tokenizer_config.json names: the model was trained with it.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from runtime.errors import ConfigError
from runtime.prompt.marks import BREAK, well_formed

_TAG = re.compile(r"<.+>|\[.+\]")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def read_json(path: Path) -> dict[str, Any]:
    """The object in an optional file of a model's folder."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


class TextRun(NamedTuple):
    """Text with no control token in it."""

    text: str
    is_first: bool  # nothing precedes it in the prompt
    offsets: Sequence[int] = ()  # character offsets, to be turned into token positions


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: dict[str, str]) -> None:
        self.named_tokens = named_tokens  # bos_token and the like, which templates use
        eos = backend.token_to_id(named_tokens.get("eos_token", ""))
        self.eos_token_ids = frozenset(() if eos is None else (eos,))
        backend.no_truncation()
        backend.no_padding()

        # Control tokens are the special tokens, and any other added token that looks like a tag, such as <think>.
        added = backend.get_added_tokens_decoder()
        special = {id: token for id, token in added.items() if token.special or token.content in named_tokens.values()}
        controls = special | {id: token for id, token in added.items() if _TAG.fullmatch(token.content)}
        self.special_ids = frozenset(special)
        self.control_ids = {token.content: id for id, token in controls.items()}
        self._control_pattern = _any_of(self.control_ids)
        self._special_pattern = _any_of(token.content for token in special.values())
        self._strips_left = {token.content for token in controls.values() if token.lstrip}
        self._strips_right = {token.content for token in controls.values() if token.rstrip}

        decoder_json = backend.decoder.__getstate__() if backend.decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder_json
        prepends_space = b'"Metaspace"' in decoder_json and b'"never"' not in decoder_json
        self.pads_first_word = prepends_space or b'"Strip"' in decoder_json
        self._pieces = {id: token.content.encode() for id, token in added.items()}  # the others are added on first use

        # SentencePiece vocabularies put a space ahead of the prompt's first word only. So a later run is tokenized
        # behind this added token, which no text holds, and the token is dropped afterwards.
        self._lead = secrets.token_hex(8)
        backend.add_tokens([tokenizers.AddedToken(self._lead, normalized=False)])
        [self._lead_id] = backend.encode(self._lead, add_special_tokens=False).ids

        # The tokens that go around a raw prompt, such as BOS.
        framed = backend.encode(self._lead).ids
        middle = framed.index(self._lead_id)
        self.opening = framed[:middle]
        self.closing = framed[middle + 1 :]

        # From here on the library treats all that it is given as text.
        backend.post_processor = None  # it would also trim offsets
        backend.add_special_tokens([tokenizers.AddedToken(text, special=True) for text in self.control_ids])
        backend.encode_special_tokens = True
        self._backend = backend

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ConfigError(f"cannot read {path}: {error}. Save the tokenizer with a current transformers") from None
        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        named_tokens = {}
        for name in _NAMED_TOKENS:
            if token := config.get(name):
                named_tokens[name] = token if isinstance(token, str) else token["content"]
        return cls(backend, named_tokens)

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        """One token for each byte, then ChatML's two, for random weights that come with no tokenizer."""
        spelling = {byte: chr(code) for code, byte in _TO_LATIN_1.items()}
        vocabulary = {spelling.get(byte, chr(byte)): byte for byte in range(256)}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges=[]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        return cls(backend, {"eos_token": "<|im_end|>"})

    def encode(self, text: str) -> list[int]:
        """The ids of a raw prompt: control strings are control tokens, and BOS is added if the model has one."""
        runs, controls = self.split(well_formed(text))
        encoded = self.encode_runs([TextRun(run, index == 0) for index, run in enumerate(runs)])
        ids = self.opening + encoded[0][0]
        for control, (run_ids, _) in zip(controls, encoded[1:], strict=True):
            ids += (control, *run_ids)
        return ids + self.closing

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """The runs of text, some of them empty, and the control token between each two."""
        parts = self._control_pattern.split(text)
        runs = parts[::2]
        controls = parts[1::2]
        if self._strips_left or self._strips_right:
            for index, control in enumerate(controls):
                if control in self._strips_left:
                    runs[index] = runs[index].rstrip()
                if control in self._strips_right:
                    runs[index + 1] = runs[index + 1].lstrip()
        return runs, [self.control_ids[control] for control in controls]

    def encode_runs(self, runs: Sequence[TextRun]) -> list[tuple[list[int], list[int]]]:
        """For each run its ids, and how many of them lie wholly before each of its offsets. Releases the GIL."""
        texts = [run.text if run.is_first else self._lead + run.text for run in runs]
        encoded = []
        for run, encoding in zip(runs, self._backend.encode_batch(texts, add_special_tokens=False), strict=True):
            lead_tokens = 0 if run.is_first else 1
            lead_characters = lead_tokens * len(self._lead)
            positions = [_count_before(encoding, offset + lead_characters) - lead_tokens for offset in run.offsets]
            encoded.append((encoding.ids[lead_tokens:], positions))
        return encoded

    def defuse(self, text: str, *, keep_tags: bool = False) -> str:
        """Keep a caller's control strings from becoming control tokens. `keep_tags` spares tags such as <think>."""
        text = well_formed(text)
        pattern = self._special_pattern if keep_tags else self._control_pattern
        return pattern.sub(lambda match: BREAK.join(match[0]), text)

    def piece(self, token: int) -> bytes:
        """The bytes of a token, which need not be whole characters. An id that only pads the vocabulary has none."""
        piece = self._pieces.get(token)
        if piece is None and 0 <= token < self._lead_id:
            piece = self._bytes_of(self._backend.id_to_token(token) or "")
            self._pieces[token] = piece
        return piece or b""

    def _bytes_of(self, spelling: str) -> bytes:
        if self._is_byte_level:
            return spelling.translate(_TO_LATIN_1).encode("latin-1", "replace")
        if byte := _BYTE.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of a whole sequence, special tokens included."""
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_first_word else text


def _count_before(encoding: tokenizers.Encoding, offset: int) -> int:
    """The number of tokens that end at or before a character offset."""

    def end(index: int) -> int:
        characters = encoding.token_to_chars(index)
        assert characters is not None  # only a post-processor adds tokens that have none
        return characters[1]

    return bisect_right(range(len(encoding)), offset, key=end)


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(strings, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # the latter matches nothing
    return re.compile(f"({alternatives})")
