"""Fields that this server cannot honour. They would change the answer, so they are refused and not ignored.

A body declares each in one line, and its translator calls `refuse_unsupported`:

    lora_path: Unsupported = None
    functions: Annotated[Any, Refused("use tools")] = None
"""

from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias, get_type_hints

from msgspec import Struct

from runtime.errors import InvalidRequestError


class Refused(NamedTuple):
    advice: str = "leave it out"
    cause: str = "not supported by this server"
    even_if_empty: bool = False  # a 0 or a {} asks for something too

    def check(self, name: str, value: object) -> None:
        is_set = value is not None and value is not False
        if is_set and (self.even_if_empty or is_given(value)):
            raise InvalidRequestError(f"{name}: {self.cause}; {self.advice}")


Unsupported: TypeAlias = Annotated[Any, Refused()]


def refuse_unsupported(body: Struct) -> None:
    for name, refusal in _refusals(type(body)).items():
        refusal.check(name, getattr(body, name))


def is_given(value: object) -> bool:
    """Some clients send a field that they do not use as an object, or a batch's list, with nothing but blanks."""
    if isinstance(value, dict):
        return any(each not in (None, "") for each in value.values())
    if isinstance(value, list):
        return any(each not in (None, "") for each in value)
    return bool(value)


@cache
def _refusals(kind: type) -> dict[str, Refused]:
    return {
        name: annotation
        for name, hint in get_type_hints(kind, include_extras=True).items()
        for annotation in getattr(hint, "__metadata__", ())
        if isinstance(annotation, Refused)
    }
