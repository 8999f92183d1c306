"""Every chat template that the tests know, each with a small tokenizer in which its own tags are tokens."""

import re
from functools import cache

import tokenizers

from runtime.prompt.codec import Codec
from runtime.prompt.tokenizer import Tokenizer
from tests.support.prompts import FORGETFUL, SHARED, TEMPLATES, WINDOW_SOURCES, tokenizer_json

OWN = TEMPLATES | WINDOW_SOURCES | {"forgetful": FORGETFUL}
# As SmolLM3's: tools are printed as Python values, and only they end the system turn.
OWN["python_tools"] = (
    "<|im_start|>system\n{{ messages[0].content if messages[0].role == 'system' }}\n\n{% if tools %}Use these:\n"
    "{% for tool in tools %}{{ tool | string }}\n{% endfor %}<|im_end|>\n{% endif %}"
    "{% for message in messages if message.role != 'system' %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PUBLISHED = {path.stem: path for path in sorted(SHARED.glob("*templates/*.jinja"))}
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

_BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
_WORD = r"[\w\"\N{LOWER ONE EIGHTH BLOCK}|:]+"
_SPECIAL = re.compile(rf"<{_BAR}{_WORD}{_BAR}?>|<{_WORD}{_BAR}>|\[/?[A-Z_]{{4,}}\]|<\w+_of_\w+>|<SPECIAL_\d+>")
_ADDED = re.compile(r"</?(?:\w+:)?(?:think|tool_call|tool_response|arg_key|arg_value)s?>")


def source_of(name):
    return OWN[name] if name in OWN else PUBLISHED[name].read_text()


def tags_of(name):
    """The template's special tokens, and its tags that are tokens without being special."""
    source = source_of(name)
    return sorted(set(_SPECIAL.findall(source))), sorted(set(_ADDED.findall(source)))


def backend_for(name):
    backend = tokenizers.Tokenizer.from_str(tokenizer_json("untagged"))
    special, added = tags_of(name)
    backend.add_special_tokens(special)
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in added])
    return backend


@cache
def codec_for(name):
    return Codec(Tokenizer(backend_for(name), NAMED_TOKENS), {"default": source_of(name)})
