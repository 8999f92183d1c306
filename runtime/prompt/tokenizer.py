"""Text to token ids, and ids to bytes.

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


class Run(NamedTuple):
    """Text with no control token in it."""

    text: str
    is_first: bool  # nothing precedes it in the prompt
    offsets: Sequence[int] = ()  # of the characters whose positions in tokens are wanted


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: dict[str, str]) -> None:
        self.named_tokens = named_tokens  # bos_token and the like, which templates use
        eos = backend.token_to_id(named_tokens.get("eos_token", ""))
        self.eos_token_ids = frozenset(() if eos is None else (eos,))
        backend.no_truncation()
        backend.no_padding()

        added = backend.get_added_tokens_decoder()
        special = {id: token for id, token in added.items() if token.special or token.content in named_tokens.values()}
        controls = special | {id: token for id, token in added.items() if _TAG.fullmatch(token.content)}
        self.special_ids = frozenset(special)
        self.control_ids = {token.content: id for id, token in controls.items()}
        self._controls = _any_of(self.control_ids)
        self._specials = _any_of(token.content for token in special.values())
        self._eats_left = {token.content for token in controls.values() if token.lstrip}
        self._eats_right = {token.content for token in controls.values() if token.rstrip}

        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level = b'"ByteLevel"' in decoder
        self.pads_first_word = b'"Strip"' in decoder or (b'"Metaspace"' in decoder and b'"never"' not in decoder)
        self._pieces = {id: token.content.encode() for id, token in added.items()}

        # An added token that no text holds. A run that starts with it is not at the start of the prompt, which
        # matters to SentencePiece vocabularies: they put a space ahead of the first word only.
        self._lead = secrets.token_hex(8)
        backend.add_tokens([tokenizers.AddedToken(self._lead, normalized=False)])
        [self._lead_id] = backend.encode(self._lead, add_special_tokens=False).ids
        framed = backend.encode(self._lead).ids
        lead = framed.index(self._lead_id)
        self.opening, self.closing = framed[:lead], framed[lead + 1 :]  # around a raw prompt, such as BOS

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
        named = {name: config[name] for name in _NAMED_TOKENS if config.get(name)}
        return cls(backend, {name: text if isinstance(text, str) else text["content"] for name, text in named.items()})

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        """One token for each byte, then ChatML's two, for random weights that come with no tokenizer."""
        spelling = {byte: chr(code) for code, byte in _TO_LATIN_1.items()}
        backend = tokenizers.Tokenizer(models.BPE({spelling.get(byte, chr(byte)): byte for byte in range(256)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        return cls(backend, {"eos_token": "<|im_end|>"})

    def encode(self, text: str) -> list[int]:
        """The ids of a raw prompt: control strings are control tokens, and BOS is added if the model has one."""
        runs, controls = self.split(well_formed(text))
        encoded = self.encode_runs([Run(run, index == 0) for index, run in enumerate(runs)])
        ids = self.opening + encoded[0][0]
        for control, (run_ids, _) in zip(controls, encoded[1:], strict=True):
            ids += (control, *run_ids)
        return ids + self.closing

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """The runs of text, some of them empty, and the control token between each two."""
        parts = self._controls.split(text)
        runs, controls = parts[::2], parts[1::2]
        if self._eats_left or self._eats_right:
            for index, control in enumerate(controls):
                if control in self._eats_left:
                    runs[index] = runs[index].rstrip()
                if control in self._eats_right:
                    runs[index + 1] = runs[index + 1].lstrip()
        return runs, [self.control_ids[control] for control in controls]

    def encode_runs(self, runs: Sequence[Run]) -> list[tuple[list[int], list[int]]]:
        """For each run its ids, and how many of them lie wholly before each of its offsets. Releases the GIL."""
        texts = [run.text if run.is_first else self._lead + run.text for run in runs]
        encoded = []
        for run, encoding in zip(runs, self._backend.encode_batch(texts, add_special_tokens=False), strict=True):
            skip, shift = (0, 0) if run.is_first else (1, len(self._lead))
            encoded.append((encoding.ids[skip:], [_count_before(encoding, at + shift) - skip for at in run.offsets]))
        return encoded

    def defuse(self, text: str, *, keep_tags: bool = False) -> str:
        """Break up a caller's control strings. `keep_tags` spares those that a model writes, such as <think>."""
        text = well_formed(text)
        pattern = self._specials if keep_tags else self._controls
        return pattern.sub(lambda match: BREAK.join(match[0]), text)

    def piece(self, token: int) -> bytes:
        """The bytes of a token, which need not be whole characters. Models pad their vocabulary with empty ones."""
        piece = self._pieces.get(token)
        if piece is None and 0 <= token < self._lead_id:
            piece = self._pieces[token] = self._bytes_of(self._backend.id_to_token(token) or "")
        return piece or b""

    def _bytes_of(self, spelling: str) -> bytes:
        if self._byte_level:
            return spelling.translate(_TO_LATIN_1).encode("latin-1", "replace")
        if byte := _BYTE.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of a whole sequence, special tokens included."""
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_first_word else text


def _count_before(encoding: tokenizers.Encoding, offset: int) -> int:
    def end(index: int) -> int:
        characters = encoding.token_to_chars(index)
        assert characters is not None  # only a post-processor adds tokens that have none
        return characters[1]

    return bisect_right(range(len(encoding)), offset, key=end)


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(strings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
