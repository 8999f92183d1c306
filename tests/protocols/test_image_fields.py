"""What each protocol makes of an image, before any model is involved."""

import base64
import json

import numpy as np
import pytest

from runtime.embedded.arguments import for_generate
from runtime.errors import InvalidRequestError
from runtime.images.sight import Blindness
from runtime.prompt.conversation import Image, Marker, Text, ToolResult
from runtime.prompt.images import images_in
from runtime.protocols.anthropic import request as anthropic
from runtime.protocols.bodies import decode
from runtime.protocols.caller import Caller, Origin
from runtime.protocols.openai import chat_request
from runtime.protocols.responses import request as responses
from tests.support.chats import MARK, text
from tests.support.pictures import data_url, to_base64

FILE = bytes(range(256))  # its base64 has padding, and both of the signs that differ in a URL
DATA = to_base64(FILE)
URL = data_url(FILE)
SEEING = Origin(caller=Caller(), sight=object())  # a translator only asks whether there is a sight
BLIND = Origin(caller=Caller(), sight=Blindness("install the extra"))
STAND_IN = "[An image was here. This model cannot see images.]"


def parsed(kind, **fields):
    return decode(json.dumps(fields).encode(), kind)


def on_messages(origin, source, role="user", **fields):
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": source}} | fields
    if role == "tool":
        role, block = "user", {"type": "tool_result", "tool_use_id": "t", "content": [text("Here."), block]}
    return messages_job(origin, [text("Look."), block], role)


def messages_job(origin, content, role="user"):
    body = parsed(anthropic.MessagesBody, messages=[{"role": role, "content": content}])
    return anthropic.to_job(origin, body, tools_first=True)


def on_chat(origin, source, role="user", **fields):
    return chat_job(origin, {"type": "image_url", "image_url": {"url": source}} | fields, role)


def chat_job(origin, part, role="user", **fields):
    body = parsed(chat_request.ChatBody, messages=[{"role": role, "content": [text("Look."), part]}], **fields)
    return chat_request.to_job(origin, body, 100)


def on_responses(origin, source, role="user", **fields):
    parts = [{"type": "input_text", "text": "Look."}, {"type": "input_image", "image_url": source} | fields]
    item = {"role": role, "content": parts}
    if role in ("tool", "custom"):
        kind = "function_call_output" if role == "tool" else "custom_tool_call_output"
        item = {"type": kind, "call_id": "t", "output": parts}
    body = parsed(responses.ResponsesBody, input=[item])
    return responses.translate(origin, body, responses.Inputs([], body.input_items)).job


PLACES = [
    (on_messages, "user", "messages.0.content.1"),
    (on_messages, "tool", "messages.0.content.1.content.1"),
    (on_chat, "user", "messages.0.content.1"),
    (on_chat, "tool", "messages.0.content.1"),
    (on_responses, "user", "input.0.content.1"),
    (on_responses, "tool", "input.0.output.1"),
    (on_responses, "custom", "input.0.output.1"),
]
WRONG_SOURCES = {
    "https://example.invalid/cat.png": "fetches no URL",
    "file:///pictures/cat": "fetches no URL",
    "/pictures/cat.png": "opens no file",
    "C:\\pictures\\cat": "opens no file",
    f"b'{DATA}'": "not base64",
    URL[:-3]: "not base64",
    "data:image/svg+xml,<svg/>": "not base64",
    "é": "not base64",
    "": "no image",
    None: "no image",
    7: "no image",
}


def last_block(job):
    return job.conversation.messages[0].blocks[-1]


def refusal(translate, *args, **fields):
    with pytest.raises(InvalidRequestError) as caught:
        translate(SEEING, *args, **fields)
    return str(caught.value)


@pytest.mark.parametrize(("translate", "role", "name"), PLACES)
def test_an_image_keeps_its_bytes_its_place_and_its_marker(translate, role, name):
    job = translate(SEEING, URL, role, cache_control=MARK)
    assert [(image.data, image.name) for image in images_in(job.conversation)] == [(FILE, name)]
    assert type(last_block(job)) is (Image if role == "user" else ToolResult)
    assert last_block(job).marker == Marker("5m")
    assert job.notices == ()


@pytest.mark.parametrize(("translate", "role", "name"), PLACES)
def test_a_wrong_source_is_refused_by_name_with_the_fix(translate, role, name):
    for source, cause in WRONG_SOURCES.items():
        message = refusal(translate, source, role)
        assert message.startswith(f"{name}: ") and cause in message and "as base64" in message
        assert DATA[:20] not in message


@pytest.mark.parametrize(("translate", "role", "name"), PLACES)
def test_a_blind_model_gets_a_line_whatever_was_sent(translate, role, name):
    for source in URL, *WRONG_SOURCES:
        job = translate(BLIND, source, role, detail="low")
        block = last_block(job)
        assert (block.text if role == "user" else block.content[-1]) == STAND_IN
        [notice] = job.notices
        assert notice.endswith("install the extra")


@pytest.mark.parametrize(
    "source",
    [
        DATA,
        DATA.rstrip("="),
        base64.urlsafe_b64encode(FILE).decode(),
        base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        data_url(FILE, "application/octet-stream"),
        data_url(FILE, ""),
        data_url(FILE, "image/jpeg;name=a,b.jpg;charset=utf-8"),
        f"DATA:image/png;BASE64, {DATA}",
        f"data:image/png;base64,{URL}",
    ],
    ids=range(9),
)
def test_base64_is_read_as_people_write_it(source):
    assert last_block(on_messages(SEEING, source)).data == FILE


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"type": "image", "source": {"type": "base64", "data": DATA}},
        {"type": "image", "source": {"type": "url", "url": URL}},
        {"type": "image", "data": DATA, "mimeType": "image/png"},
        {"type": "image", "base64": DATA, "mime_type": "image/png"},
        {"type": "image", "image": URL},
        {"type": "image", "url": URL},
    ],
)
def test_a_chat_takes_the_shapes_that_frameworks_pass_on(part):
    job = chat_job(SEEING, part, "tool")
    assert (last_block(job).content[-1].data, job.notices) == (FILE, ())


def test_a_file_id_is_refused():
    block = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
    assert "stores no files" in refusal(messages_job, [block])
    assert "stores no files" in refusal(on_responses, None, file_id="file-1")


@pytest.mark.parametrize(
    ("translate", "role"),
    [(on_messages, "assistant"), (on_messages, "system"), (on_responses, "assistant")]
    + [(on_chat, role) for role in ("assistant", "system", "developer")],
)
def test_a_role_that_the_hosted_api_refuses_is_told_where_images_go(translate, role):
    assert "put it in a user's" in refusal(translate, URL, role)
    assert last_block(translate(BLIND, URL, role)) == Text(STAND_IN)


def test_an_image_in_a_developers_message_becomes_a_line():
    job = on_responses(SEEING, URL, "developer")
    assert "An image was here" in last_block(job).text
    assert "put them in a user's message" in job.notices[0]


def test_a_wish_for_another_size_gets_a_notice():
    part = {"type": "image_url", "image_url": URL}
    jobs = {
        "detail": chat_job(SEEING, part | {"image_url": {"url": URL, "detail": "low"}}),
        "max_pixels": chat_job(SEEING, part | {"max_pixels": 1024}),
        "mm_processor_kwargs": chat_job(SEEING, part, mm_processor_kwargs={"do_resize": False}),
        "transformations": on_messages(SEEING, DATA, transformations={"oversized_image": "error"}),
    }
    for field, job in [*jobs.items(), ("detail", on_responses(SEEING, URL, detail="original"))]:
        [notice] = job.notices
        assert notice.startswith(field)
    assert on_responses(SEEING, URL, detail="high").notices == ()


def test_a_document_shows_its_images_in_place():
    content = [text("One."), text("Two."), {"type": "image", "source": {"data": DATA}, "cache_control": MARK}]
    document = {"type": "document", "title": "T", "source": {"type": "content", "content": content}}
    start = "<document>\ntitle: T\n\nOne.\nTwo."
    assert messages_job(SEEING, [document]).conversation.messages[0].blocks == (
        Text(start),
        Image(FILE, "messages.0.content.0.source.content.2"),
        Text("</document>", Marker()),
    )
    assert last_block(messages_job(BLIND, [document])) == Text(f"{start}\n{STAND_IN}\n</document>", Marker())

    result = {"type": "tool_result", "tool_use_id": "t", "content": [document]}
    image = Image(FILE, "messages.0.content.0.content.0.source.content.2")
    assert last_block(messages_job(SEEING, [result])) == ToolResult("t", (start, image, "</document>"), Marker())


@pytest.mark.parametrize("prompt", ["One.", ["One.", "Two."]])
@pytest.mark.parametrize("shape", [(48, 64, 3), (2, 48, 64, 3)])
def test_an_engine_tells_how_to_give_an_array_of_pixels(prompt, shape):
    body = {"text": prompt, "input_ids": None, "image_data": np.zeros(shape, np.uint8)}
    with pytest.raises(InvalidRequestError, match=r"image_data: .*48, 64, 3\); give a list.*PIL.Image.fromarray"):
        for_generate(body, "tenant")
