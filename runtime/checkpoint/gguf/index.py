"""The file in a derived folder that says where each weight lies in the GGUF files, and how it is stored there."""

from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from runtime.errors import ConfigError

INDEX = "gguf_index.json"


class Stamp(NamedTuple):
    """It changes when a file is written or replaced, even by a copy that keeps its time."""

    size: int
    modified_ns: int
    changed_ns: int


class Part(msgspec.Struct, frozen=True):
    path: str
    stamp: Stamp


class Stored(msgspec.Struct, frozen=True):
    name: str
    part: int
    offset: int  # in bytes, from the start of the file
    type: str
    shape: tuple[int, ...]  # the outermost size first, as torch has it


class Mapped(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a tensor that the layers ask for is made from stored ones, in the order of these fields."""

    sources: tuple[Stored, ...]
    stacked: bool = False  # the first dimension counts experts, and all that follows is done to each
    rows: list[int] | None = None  # of the sources' rows, one after the other
    columns: list[int] | None = None
    undo: Literal["plus_one", "negative_exp"] | None = None  # what the converter did to each number
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        axis = int(self.stacked)
        first = self.sources[0].shape
        num_rows = sum(source.shape[axis] for source in self.sources) if self.rows is None else len(self.rows)
        own = num_rows, *first[axis + 1 :]
        return *first[:axis], *(reversed(own) if self.transposed else own)


class Index(msgspec.Struct, frozen=True):
    parts: list[Part]
    tensors: dict[str, Mapped]  # by the layers' names
    file_sizes: dict[str, int]  # of the folder's other files


def stamp_of(path: str | Path) -> Stamp:
    status = Path(path).stat()
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_derived(folder: Path) -> bool:
    return (folder / INDEX).exists()


def read_index(folder: Path) -> Index:
    try:
        return msgspec.json.decode((folder / INDEX).read_bytes(), type=Index)
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read {folder / INDEX} ({error}); delete its folder, which is made anew") from None
