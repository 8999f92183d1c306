"""Turns text into token ids, and ids into bytes.

Control tokens are split off here and not by the `tokenizers` library, which is only ever given text to treat as text.
The runs between control tokens are tokenized independently, as that library does it, so the ids are the same.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from runtime.prompt.marks import BREAK, well_formed
from runtime.prompt.splitter import Splitter

_TAG = re.compile(r"<.+>|\[.+\]")
# Gemma's vocabulary has tokens for these. They are ordinary text, and the model has seen them spelt in no other way.
_HTML_TAG = re.compile(
    r"</?(a|b|i|u|s|h[1-6]|em|strong|su[bp]|code|blockquote|span|div|img|iframe|bbox|html|body|footer|ul|li"
    r"|table|caption|t[dhr]|t(head|body|foot))>"
)
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
SLICE_CHARACTERS = 1 << 14  # a large text is measured in slices. Tokenizing megabytes at once would take gigabytes
_CUT_TOKENS = 32  # more than a cut through a word adds to the count
_BATCH_RUNS = 256  # the library holds the GIL while it takes a batch in, and while it frees the results

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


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
        self.is_empty = backend.get_vocab_size(with_added_tokens=False) == 0
        backend.no_truncation()
        backend.no_padding()

        # Control tokens are the special tokens, and any other added token that looks like a tag, such as <think>.
        added = backend.get_added_tokens_decoder()
        special = {id: token for id, token in added.items() if token.special or token.content in named_tokens.values()}
        controls = special | {id: token for id, token in added.items() if _is_tag(token.content)}
        self.special_ids = frozenset(special)
        self.control_ids = {token.content: id for id, token in controls.items()}
        self._at_controls = Splitter(self.control_ids)
        self._at_specials = Splitter(token.content for token in special.values())
        self._strips_left = {token.content for token in controls.values() if token.lstrip}
        self._strips_right = {token.content for token in controls.values() if token.rstrip}

        decoder_json = backend.decoder.__getstate__() if backend.decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder_json
        prepends_space = b'"Metaspace"' in decoder_json and b'"never"' not in decoder_json
        self.pads_first_word = prepends_space or b'"Strip"' in decoder_json
        # SentencePiece spells even an added run of spaces with its own sign for them.
        literal = added if self._is_byte_level else controls
        self._pieces = {id: token.content.encode() for id, token in literal.items()}  # others are added on first use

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
    def empty(cls) -> "Tokenizer":
        """For trained weights that come with no tokenizer. No id has a text, since any text would be made up."""
        return cls(tokenizers.Tokenizer(models.BPE()), {})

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

    @property
    def adds_tokens(self) -> bool:
        """Does it put anything, such as BOS, around a raw prompt?"""
        return bool(self.opening or self.closing)

    def encode(self, text: str) -> list[int]:
        """The ids of a raw prompt: control strings are control tokens, and BOS is added if the model has one."""
        return self.opening + self.encode_part(well_formed(text), is_first=True) + self.closing

    def encode_part(self, text: str, *, is_first: bool = False) -> list[int]:
        """The ids of a part of a prompt, with nothing around them. `is_first` is as in `TextRun`."""
        texts, controls = self.split(text)
        runs = [TextRun(run, is_first and index == 0) for index, run in enumerate(texts)]
        encoded = iter(self.encode_runs([run for run in runs if run.text]))  # an image has thousands of empty runs
        first, *rest = (next(encoded)[0] if run.text else [] for run in runs)
        for control, run_ids in zip(controls, rest, strict=True):
            first += (control, *run_ids)
        return first

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """The runs of text, some of them empty, and the control token between each two."""
        parts = self._at_controls.split(text)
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
        encoded = []
        for start in range(0, len(runs), _BATCH_RUNS):
            batch = runs[start : start + _BATCH_RUNS]
            texts = [run.text if run.is_first else self._lead + run.text for run in batch]
            for run, encoding in zip(batch, self._backend.encode_batch(texts, add_special_tokens=False), strict=True):
                lead_tokens = 0 if run.is_first else 1
                lead_characters = lead_tokens * len(self._lead)
                positions = [_count_before(encoding, offset + lead_characters) - lead_tokens for offset in run.offsets]
                encoded.append((encoding.ids[lead_tokens:], positions))
        return encoded

    def encode_plain(self, text: str, *, is_first: bool) -> list[int]:
        """The ids of a text in which even a control string is only text. `is_first` is as in `TextRun`."""
        [(ids, _)] = self.encode_runs([TextRun(text, is_first)])
        return ids

    def find_overflow(self, text: str, max_tokens: int) -> tuple[int, int] | None:
        """The characters and the tokens of a start of the text that is surely over `max_tokens`, if there is one."""
        num_tokens = 0
        for num_slices, start in enumerate(range(0, len(text), SLICE_CHARACTERS), 1):
            end = min(start + SLICE_CHARACTERS, len(text))
            num_tokens += len(self.encode_plain(text[start:end], is_first=False))
            if num_tokens - num_slices * _CUT_TOKENS > max_tokens:
                return end, num_tokens
        return None

    def normalized_bytes(self, text: str) -> int:
        """The size of what is really tokenized. Unicode normalization can make a text 11 times as large."""
        if text.isascii():
            return len(text)
        normalizer = self._backend.normalizer
        return len((normalizer.normalize_str(text) if normalizer else text).encode())

    def defuse(self, text: str, *, keep_tags: bool = False) -> str:
        """Keep a caller's control strings from becoming control tokens. `keep_tags` spares tags such as <think>."""
        splitter = self._at_specials if keep_tags else self._at_controls
        parts = splitter.split(well_formed(text))
        if len(parts) > 1:
            parts[1::2] = [BREAK.join(control) for control in parts[1::2]]
        return "".join(parts)

    def piece(self, token: int) -> bytes:
        """The bytes of a token, which need not be whole characters. A padding id or an image's key has none."""
        piece = self._pieces.get(token)
        if piece is None and 0 <= token < self._lead_id:
            piece = self._bytes_of(self.spelling(token))
            self._pieces[token] = piece
        return piece or b""

    def spelling(self, token: int) -> str:
        """A token as the vocabulary writes it, like `Ġthe`."""
        return self._backend.id_to_token(token) or ""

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


def _is_tag(text: str) -> bool:
    return bool(_TAG.fullmatch(text)) and not _HTML_TAG.fullmatch(text)


def _count_before(encoding: tokenizers.Encoding, offset: int) -> int:
    """The number of tokens that end at or before a character offset."""

    def end(index: int) -> int:
        characters = encoding.token_to_chars(index)
        assert characters is not None  # only a post-processor adds tokens that have none
        return characters[1]

    return bisect_right(range(len(encoding)), offset, key=end)
