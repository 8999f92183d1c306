"""Writes the folder that stands for a GGUF model. It appears whole, or not at all."""

import json
import shutil
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from runtime.checkpoint.gguf.config import make_config
from runtime.checkpoint.gguf.folder import RefusedFileError
from runtime.checkpoint.gguf.header import read_header
from runtime.checkpoint.gguf.index import INDEX, Index, Part, stamp_of
from runtime.checkpoint.gguf.reader import check_types
from runtime.checkpoint.gguf.sizes import sizes_as_config
from runtime.checkpoint.gguf.tensors import layer_of, map_tensors
from runtime.checkpoint.gguf.tokenizer import generation_files, tokenizer_files
from runtime.checkpoint.tokenizer_files import REFUSAL
from runtime.errors import ConfigError


def write_folder(folder: Path, paths: Sequence[Path], *, heads_only: bool = False) -> None:
    """With `heads_only`, the files have their sizes and their headers, but zeros in the place of their tensors."""
    parts = [Part(str(path), stamp_of(path)) for path in paths]
    header = read_header(paths)
    if heads_only:
        header = header._replace(rope_factors={name: [1.0] * len(each) for name, each in header.rope_factors.items()})
    architecture = header.metadata.get("general.architecture")
    config = sizes_as_config(header.metadata)  # stands in if there is no whole one
    try:
        config = make_config(header)
        # Further blocks predict tokens beyond the next, which plain decoding does not need.
        extra_blocks = range(config["num_hidden_layers"], header.metadata[f"{architecture}.block_count"])
        used = [tensor for name, tensor in header.tensors.items() if layer_of(name) not in extra_blocks]
        check_types(used)
        tensors = map_tensors(str(architecture), config, used)
    except ConfigError as refusal:
        raise RefusedFileError(str(refusal), config) from None

    texts = _tokenizer_files(header.metadata) | {"config.json": json.dumps(config, indent=2)}
    files = {name: text.encode() for name, text in texts.items()}
    index = Index(parts, tensors, {name: len(content) for name, content in files.items()})
    _publish(folder, files | {INDEX: msgspec.json.encode(index)})


def _tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, str]:
    """A refusal is kept for later, because the weights are still good with a tokenizer from elsewhere."""
    try:
        return tokenizer_files(metadata)
    except ConfigError as refusal:
        return generation_files(metadata) | {REFUSAL: str(refusal)}


def _publish(folder: Path, files: dict[str, bytes]) -> None:
    draft = folder.with_name(f"{folder.name}.{uuid.uuid4().hex}")
    try:
        draft.mkdir()
        for name, content in files.items():
            (draft / name).write_bytes(content)
        draft.rename(folder)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        if not (folder / INDEX).exists():  # else another process was quicker
            raise ConfigError(f"cannot write {folder}: {error.strerror}; make room, or set XDG_CACHE_HOME") from None
