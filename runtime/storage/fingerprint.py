"""Names what stored KV depends on: the checkpoint's contents and how it is run, but never a name or a path.

KV of another *fingerprint* is never used. KV of other *arithmetic* differs only in its last bits, so it is used unless
the same bits were asked for.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from radix.hashing import namespace
from runtime.checkpoint.files import read_json, weight_files
from runtime.config import OWN_QUANTIZATIONS, Config
from runtime.model.weights import QUANTIZER_VERSION
from runtime.model.weights.methods import quantization_files
from runtime.scheduling.step import RunnerInfo

# The back ends whose sums depend on the batch, unless they are told to be deterministic.
_ORDER_BY_BATCH = "triton", "torch"


class Origin(NamedTuple):
    """Where a server's KV comes from, and so which stored KV it can use."""

    fingerprint: str
    accepted: frozenset[str]  # that, and the other fingerprint that earlier versions may have given the same KV
    arithmetic: str
    needs_same_bits: bool


def origin_of(checkpoint_hash: str, config: Config, info: RunnerInfo) -> Origin:
    own = fingerprint(checkpoint_hash, config, info)
    earlier = fingerprint(checkpoint_hash, config, info, exact=False)
    arithmetic = info.arithmetic
    if info.backend in _ORDER_BY_BATCH and not config.enable_deterministic_inference:
        arithmetic += ", any order"
    return Origin(own, frozenset({own, earlier}), arithmetic, config.enable_deterministic_inference)


def hash_checkpoint(folder: Path, load_format: str) -> str:
    """A hash of the config and of every byte of the weights. The shards are read in parallel."""
    config = folder / "config.json"
    files = [config, *quantization_files(folder)]
    source = "dummy" if load_format == "dummy" else "auto"  # the other formats are names for that
    if source != "dummy":
        files += weight_files(folder)
    with ThreadPoolExecutor(8) as pool:
        fields = [source, *pool.map(_hash_file, files)]
    if read_json(config).get("quantization_config"):  # earlier versions unpacked gpt-oss, and so computed other KV
        fields.append("packed")
    return namespace(*fields)


def fingerprint(checkpoint_hash: str, config: Config, info: RunnerInfo, *, exact: bool = True) -> str:
    """Servers with the same fingerprint can use each other's KV.

    In chunks of format 1, `exact` is False for a GPU outside its deterministic mode. The arithmetic now says that.
    """
    device_type = info.device.partition(":")[0]
    # Tensor ranks add up partial sums, which round differently. Pipeline ranks change no bit, so they do not count.
    fields = [checkpoint_hash, info.dtype, info.kv_dtype, info.backend, device_type, str(exact), str(config.tp_size)]
    if info.rope_choice:  # only then, so that the fingerprints of all other models stay as they are stored
        fields.append(info.rope_choice)
    if info.limits.checkpoint_slots:  # each rank lays out its share of a state over its own part of the stored rows
        fields.append(f"{config.pp_size} stages")
    if config.quantization in OWN_QUANTIZATIONS:
        fields.append(f"{config.quantization} weights, version {QUANTIZER_VERSION}")
    return namespace(*fields)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
