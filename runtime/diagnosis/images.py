"""Tells whether a prompt leaves an earlier one at an image: one that is another now, or that is gone."""

from typing import Literal, NamedTuple

from runtime.prompt.conversation import Prompt

# What a template writes ahead of an image may go with it, and the text there may merge with what takes its place.
_LEAD_TOKENS = 4


class ImagePlace(NamedTuple):
    path: str
    content: int  # Python's own hash, as in `subject`
    start: int
    end: int

    @property
    def message(self) -> list[str]:
        return self.path.split(".")[:2]


class ImageChange(NamedTuple):
    cause: Literal["image", "image_removed"]
    block: str  # where the earlier prompt had it


def image_places(prompt: Prompt) -> tuple[ImagePlace, ...]:
    pairs = zip(prompt.image_paths, prompt.images, strict=False)  # a raw prompt has no paths
    return tuple(ImagePlace(path, hash(image.digest), image.start, image.end) for path, image in pairs)


def changed_image(
    new: tuple[ImagePlace, ...], old: tuple[ImagePlace, ...], common: int, limit: int
) -> ImageChange | None:
    """The prompts have their first `common` tokens in common, and fewer than `limit`."""
    for was in old:
        if was.end <= common or was.start >= limit + _LEAD_TOKENS:
            continue
        now = {place.path: place.content for place in new if place.message == was.message}
        if now.get(was.path) == was.content:
            continue
        before = [place.content for place in old if place.message == was.message]
        if len(now) < len(before):
            return ImageChange("image_removed", was.path)
        if list(now.values()) != before:  # else it has only moved behind other text
            return ImageChange("image", was.path)
    return None
