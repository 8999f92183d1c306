"""Names what stored KV depends on: the checkpoint's contents and the arithmetic, but never a name or a path."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from radix.hashing import namespace
from runtime.checkpoint.files import weight_files
from runtime.config import Config
from runtime.scheduling.step import RunnerInfo


def hash_checkpoint(folder: Path, load_format: str) -> str:
    """A hash of the config and of every byte of the weights. The shards are read in parallel."""
    files = [folder / "config.json"]
    if load_format != "dummy":
        files += weight_files(folder)
    with ThreadPoolExecutor(8) as pool:
        return namespace(load_format, *pool.map(_hash_file, files))


def fingerprint(checkpoint_hash: str, config: Config, info: RunnerInfo) -> str:
    """Servers with the same fingerprint compute the same KV, so each can use what the other has stored."""
    device_type = info.device.partition(":")[0]
    exact = device_type == "cpu" or config.enable_deterministic_inference
    # Tensor ranks add up partial sums, which round differently. Pipeline ranks change no bit, so they do not count.
    fields = [checkpoint_hash, info.dtype, info.kv_dtype, info.backend, device_type, str(exact), str(config.tp_size)]
    if info.rope_choice:  # only then, so that the fingerprints of all other models stay as they are stored
        fields.append(info.rope_choice)
    return namespace(*fields)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
