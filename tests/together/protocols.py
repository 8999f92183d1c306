"""Asks the same question in each protocol, and reads the answers into one form."""

from typing import NamedTuple

from tests.support.chats import MARK, text
from tests.support.pictures import data_url, to_base64

OUTPUT_TOKENS = 16
RAW_PROTOCOLS = "completions", "generate"  # they take a prompt's text, and so have no markers and no bill

# Sampled output does not repeat itself, so a draft can only come from an earlier answer.
_SAMPLING = {"temperature": 1.0, "ignore_eos": True}
_SEED = 7
_MARKER = MARK | {"ttl": "1h"}  # on a busy machine, five minutes can pass during a flood


class Question(NamedTuple):
    """One user message: perhaps an image, then `prefix`, then `tail`. A marker goes at the end of `prefix`."""

    prefix: str
    tail: str
    image: bytes | None = None
    is_marked: bool = False
    salt: str = "warm"

    def content(self, image_part):
        parts = [text(self.prefix, **_MARKER) if self.is_marked else text(self.prefix), text(self.tail)]
        return [{"role": "user", "content": [image_part(self.image), *parts] if self.image else parts}]

    @property
    def chat(self):
        return self.content(lambda data: {"type": "image_url", "image_url": {"url": data_url(data)}})

    @property
    def fields(self):
        return _SAMPLING | {"seed": _SEED, "cache_salt": self.salt}


class Answer(NamedTuple):
    bits: object  # the output, with its logprobs if the protocol shows them
    hit: int
    loaded: dict  # the part of the hit that came from each tier
    read: int | None = None  # this and the next are the bill of a marked question
    written: int | None = None
    loss: dict | None = None


def call(http, route, body=None):
    response = http.get(route) if body is None else http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def ask(http, protocol, question):
    return _PROTOCOLS[protocol](http, question)


def _messages(http, question):
    def image_part(data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": to_base64(data)}}

    body = {"messages": question.content(image_part), "max_tokens": OUTPUT_TOKENS}
    reply = call(http, "/v1/messages", body | question.fields)
    usage = reply["usage"]
    assert usage["output_tokens"] == OUTPUT_TOKENS
    return _billed(reply["content"], usage, usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"])


def _chat(http, question):
    body = {"messages": question.chat, "max_tokens": OUTPUT_TOKENS}
    body |= {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    reply = call(http, "/v1/chat/completions", body | question.fields)
    (choice,) = reply["choices"]
    assert len(choice["token_ids"]) == OUTPUT_TOKENS and choice["logprobs"]["content"]
    details = reply["usage"]["prompt_tokens_details"]
    return _billed(choice, reply["usage"], details["cached_tokens"], details.get("cache_write_tokens"))


def _responses(http, question):
    body = {"input": question.content(lambda data: {"type": "input_image", "image_url": data_url(data)})}
    body |= {"max_output_tokens": OUTPUT_TOKENS, "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    reply = call(http, "/v1/responses", body | question.fields)
    (message,) = reply["output"]
    assert message["content"][0]["logprobs"]
    details = reply["usage"]["input_tokens_details"]
    return _billed(message["content"], reply["usage"], details["cached_tokens"], details.get("cache_write_tokens"))


def _billed(bits, usage, read, written):
    engine = usage["engine"]
    return Answer(bits, engine["cached_tokens"], engine.get("loaded_tokens", {}), read, written, engine["loss"])


def _completions(http, question):
    assert not question.image
    body = {"prompt": _rendered(http, question), "max_tokens": OUTPUT_TOKENS}
    body |= {"logprobs": 2, "return_cached_tokens_details": True}
    reply = call(http, "/v1/completions", body | question.fields)
    (choice,) = reply["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == OUTPUT_TOKENS
    return _unbilled(choice, reply["sglext"]["cached_tokens_details"])


def _generate(http, question):
    body = {"input_ids": _rendered(http, question), "cache_salt": question.salt, "return_logprob": True}
    body["sampling_params"] = _SAMPLING | {"sampling_seed": _SEED, "max_new_tokens": OUTPUT_TOKENS}
    if question.image:
        body["image_data"] = data_url(question.image)
    info = call(http, "/generate", body)["meta_info"]
    assert len(info["output_token_logprobs"]) == OUTPUT_TOKENS
    return _unbilled(info["output_token_logprobs"], info["cached_tokens_details"])


def _rendered(http, question):
    """The tokens of the chat, with the template's placeholder for an image."""
    prompt = call(http, "/apply-template", {"messages": question.chat})["prompt"]
    return call(http, "/tokenize", {"prompt": prompt, "add_special_tokens": False})["tokens"]


def _unbilled(bits, sources):
    sources = sources or {"device": 0, "host": 0, "storage": 0}
    loaded = {"host": sources["host"], "disk": sources["storage"]}
    return Answer(bits, sum(sources.values()), {tier: count for tier, count in loaded.items() if count})


_PROTOCOLS = {
    "messages": _messages,
    "chat": _chat,
    "responses": _responses,
    "completions": _completions,
    "generate": _generate,
}
