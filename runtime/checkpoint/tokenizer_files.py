"""Builds a checkpoint's tokenizer from tokenizer.json and the files that add to it, as `transformers` does.

tokenizer.json is followed as it stands, whatever class tokenizer_config.json names: the model was trained with it.
"""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers

from runtime.checkpoint.files import is_present, read_optional_json
from runtime.errors import ConfigError
from runtime.memory import trim

log = logging.getLogger("radixserve")

REFUSAL = "tokenizer_refusal.txt"  # in the folder made for a GGUF file: why its tokenizer could not be rebuilt
_OTHER_FORMATS = ("tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# A model may have so many ids with no token, or this share of its ids if that is more.
_PADDING_TOKENS = 1024
_PADDING_SHARE = 0.02


class _Token(msgspec.Struct):
    content: str
    special: bool = False
    normalized: bool | None = None  # by default, all but the special tokens are
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class StoredTokenizer(NamedTuple):
    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # bos_token and the like, which templates use


def no_tokenizer_json(model: object) -> ConfigError:
    return ConfigError(
        f"{model} has no tokenizer.json, and no other format of tokenizer can be read. Put the model in a folder, "
        "and add that file with transformers: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER). "
        "Or give --tokenizer-path a model that has the same tokenizer in that file"
    )


def raise_kept_refusal(folder: Path) -> None:
    if (folder / REFUSAL).exists():
        raise ConfigError((folder / REFUSAL).read_text(encoding="utf-8").strip())


def check_fit(folder: Path, model_tokens: int) -> None:
    """Refuse a tokenizer that, by its size, was made for another model.

    The sizes need not be equal: models pad their matrices, and some tokenizers add tokens that only a larger model has.
    """
    stored = read_tokenizer(folder)
    assert stored  # `find_tokenizer` has seen to that
    num_tokens = stored.backend.get_vocab_size()
    is_too_large = stored.backend.get_vocab_size(with_added_tokens=False) > model_tokens
    is_too_small = num_tokens < model_tokens - max(_PADDING_TOKENS, model_tokens * _PADDING_SHARE)
    if is_too_large or is_too_small:
        raise ConfigError(
            f"the tokenizer in {folder} has {num_tokens:,} tokens, but the model's vocabulary has {model_tokens:,}; "
            "give --tokenizer-path the tokenizer that this model was trained with"
        )


def read_tokenizer(folder: Path) -> StoredTokenizer | None:
    """None if the folder has no tokenizer in any format."""
    raise_kept_refusal(folder)
    path = folder / "tokenizer.json"
    if not is_present(path):
        if any(is_present(folder / name) for name in _OTHER_FORMATS):
            raise no_tokenizer_json(folder)
        return None
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ConfigError(f"cannot read {path}: {error}. Download it again, or save it with transformers") from None
    trim()  # parsing takes three times the memory that the tokenizer keeps
    try:
        return StoredTokenizer(backend, _add_declared_tokens(backend, folder))
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"tokenizer_config.json, special_tokens_map.json or added_tokens.json in {folder} "
            f"declares a token wrongly: {error}"
        ) from None


def _add_declared_tokens(backend: tokenizers.Tokenizer, folder: Path) -> dict[str, str]:
    """Add the tokens that only the other files know, and return those that have a name."""
    config = read_optional_json(folder / "tokenizer_config.json")
    token_map = read_optional_json(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in config:
        config = token_map | config
        numbered = msgspec.convert(config["added_tokens_decoder"], dict[int, _Token], str_keys=True)
    else:  # the older layout
        config = config | token_map
        ids = msgspec.convert(read_optional_json(folder / "added_tokens.json"), dict[str, int])
        known = backend.get_added_tokens_decoder()
        numbered = {id: _Token(content) for content, id in ids.items() if id not in known}
    if config.get("split_special_tokens"):
        log.warning("split_special_tokens in tokenizer_config.json is not applied: a template's tokens stay whole")

    named, unnamed = _special_tokens(config)
    special = [*named.values(), *unnamed]
    special_texts = {token.content for token in special}
    in_order = [numbered[id] for id in sorted(numbered)]
    if "added_tokens_decoder" not in config:
        for token in in_order:
            token.special = token.content in special_texts
    backend.add_tokens([_added(token, token.special) for token in in_order])
    added_texts = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_tokens([_added(token, True) for token in special if token.content not in added_texts])

    if moved := [token.content for id, token in numbered.items() if backend.token_to_id(token.content) != id]:
        log.warning("the tokenizer's files disagree on the ids of %r; tokenizer.json decides", moved[:5])
    return {name: token.content for name, token in named.items()}


def _special_tokens(config: dict[str, Any]) -> tuple[dict[str, _Token], list[_Token]]:
    """Those with a name, which may be one of the model's own such as `image_token`, and those without."""
    values = {name: config.get(name) for name in _STANDARD_NAMES}
    values |= {name: value for name, value in config.items() if name.endswith("_token") and isinstance(value, str)}
    unnamed = []
    for key in ("extra_special_tokens", "additional_special_tokens"):
        extra = msgspec.convert(config.get(key) or [], dict[str, Any] | list[Any])
        if isinstance(extra, dict):
            values |= extra
        else:
            unnamed += extra
    return {name: _token(value) for name, value in values.items() if value}, [_token(value) for value in unnamed]


def _token(value: object) -> _Token:
    return _Token(value) if isinstance(value, str) else msgspec.convert(value, _Token)


def _added(token: _Token, special: bool) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        token.content,
        special=special,
        normalized=not special if token.normalized is None else token.normalized,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
    )
