"""How byte-level vocabularies split text into words, before any merge.

A GGUF file holds only a name for this, in `tokenizer.ggml.pre`. The patterns are those of the models' own tokenizers.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits further what those before it have left
    ignore_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # for a file that does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(number: str, letters: str = r"\p{L}") -> str:
    """A word is a run of letters."""
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", number, punctuation, _SPACES])


def _by_case(number: str, suffix: str = "") -> str:
    """A word also ends where a capital follows a small letter."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    punctuation = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return "|".join([*words, number, punctuation, _SPACES])


_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_GPT_4 = _by_letters(_THREE_DIGITS)
_CJK = r"[\x{4e00}-\x{9fa5}\x{0800}-\x{4e00}\x{ac00}-\x{d7ff}]+"

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT_2)),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_GPT_4,)),
    "glm4 glm5": PreTokenizer((_GPT_4,), ignore_merges=True),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_GPT_4,), ignore_merges=True, adds_bos=True
    ),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 domyn-edge hunyuan solar-open grok-2": PreTokenizer(
        (_by_letters(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_by_letters(_DIGIT, letters=r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_by_case(_THREE_DIGITS, suffix=f"{_CONTRACTION}?"),)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
}
PRE_TOKENIZERS = {name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names.split()}
