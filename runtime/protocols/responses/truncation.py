"""`truncation: "auto"`: leaves out the oldest messages of a conversation that does not fit the context.

Each new cut spoils the prefix. So cuts are far apart, and their places depend only on the messages before them:
the turns that follow are cut at the same place, and hit.
"""

from msgspec.structs import replace

from runtime.errors import PromptTooLongError
from runtime.front.job import Job
from runtime.front.service import Service
from runtime.images.sight import Blindness, Sight
from runtime.prompt.conversation import Conversation, Message, ToolChange
from runtime.prompt.images import images_in
from runtime.protocols.images import bytes_without_images
from runtime.protocols.sampling import with_notices

_STRIDE_BYTES_PER_TOKEN = 1  # of the context, so cuts are about a quarter of it apart
_BYTES_PER_FEATURE = 4  # an image counts as text with as many tokens would
_OUTPUT_SHARE = 0.25  # of the context: the most that is kept free for the reply


async def truncate(service: Service, job: Job) -> Job:
    """If nothing fits, this is the shortest form, which may then be refused as any long prompt is."""
    conversation = job.conversation
    assert conversation is not None
    context_length = service.info.limits.context_length
    limit = context_length - max(min(job.params.max_new_tokens, int(_OUTPUT_SHARE * context_length)), 1)

    def cut_at(cut: int) -> Job:
        kept = _kept(conversation.messages, cut)
        num_dropped = len(conversation.messages) - len(kept)
        if not num_dropped:
            return job
        notice = f"truncation: {num_dropped:,} of the oldest messages were left out, to fit the context"
        return with_notices(replace(job, prompt=replace(conversation, messages=kept)), [notice])

    async def fits(job: Job) -> bool:
        try:
            return await service.count_tokens(job, limit) <= limit
        except PromptTooLongError:
            return False

    if await fits(job):
        return job
    stride_bytes = _STRIDE_BYTES_PER_TOKEN * context_length
    cuts = await service.in_worker(job.tenant, _cuts, conversation.messages, stride_bytes, service.sight)
    low, high = 0, len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(cut_at(cuts[middle])):
            high = middle
        else:
            low = middle + 1
    return cut_at(cuts[low]) if cuts else job


def _cuts(messages: tuple[Message, ...], stride_bytes: int, sight: Sight | Blindness) -> list[int]:
    """The indexes of the messages with which a shortened chat may start, never between a call and its result.

    They are `stride_bytes` apart. After the last full stride, every such message is listed.
    """
    cuts = []
    rest = []
    num_bytes = 0
    for index, message in enumerate(messages):
        if message.starts_turn or (message.role == "assistant" and not messages[index - 1].starts_turn):
            rest.append(index)
            if num_bytes >= stride_bytes:
                cuts.append(index)
                rest.clear()
                num_bytes = 0
        if cuts or rest:  # the system prompt stays, so it does not count
            num_bytes += _size_bytes(message, sight)
    return cuts + rest


def _size_bytes(message: Message, sight: Sight | Blindness) -> int:
    """The size by which cuts are placed. It leaves out an image's name, which changes from one turn to the next."""
    images = images_in(Conversation(messages=(message,)))
    size = bytes_without_images(message, images)
    for image in images:
        assert not isinstance(sight, Blindness)
        size += _BYTES_PER_FEATURE * sight.measure(image.data, image.name).num_features - len(image.name)
    return size


def _kept(messages: tuple[Message, ...], cut: int) -> tuple[Message, ...]:
    """The system prompt stays, and so do changes of tools, and the user's request if the cut falls inside its turn."""
    first = next(index for index, message in enumerate(messages) if message.role != "system")
    request = max((index for index in range(cut + 1) if messages[index].starts_turn), default=None)
    return tuple(
        message
        for index, message in enumerate(messages)
        if not first <= index < cut or index == request or any(isinstance(each, ToolChange) for each in message.blocks)
    )
