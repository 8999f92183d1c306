"""What stored KV depends on: the contents of the checkpoint, and the arithmetic. Never a name or a path."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from radix.hashing import namespace
from runtime.checkpoint.files import weight_files
from runtime.config import Config
from runtime.scheduling.step import RunnerInfo


def hash_checkpoint(folder: Path, load_format: str) -> str:
    """Reads every byte of the weights, the shards side by side."""
    files = [folder / "config.json", *([] if load_format == "dummy" else weight_files(folder))]
    with ThreadPoolExecutor(8) as pool:
        return namespace(load_format, *pool.map(_hash_file, files))


def fingerprint(checkpoint_hash: str, config: Config, info: RunnerInfo) -> str:
    device_type = info.device.partition(":")[0]
    exact = device_type == "cpu" or config.enable_deterministic_inference
    sums = str(config.tp_size)  # partial sums round differently; a pipeline changes no bit
    fields = [checkpoint_hash, info.dtype, info.kv_dtype, info.backend, device_type, str(exact), sums]
    if info.rope_choice:  # only then, so that the fingerprints of all other models stay as they are stored
        fields.append(info.rope_choice)
    return namespace(*fields)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
