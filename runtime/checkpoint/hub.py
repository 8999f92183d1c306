"""Finds a checkpoint's folder, and downloads it from Hugging Face in two steps: the small files, then the weights.

Between the two a caller can read the config, so that a refusal costs no long download.
The hub's client is imported only when it is needed, because it is slow to load.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.checkpoint.chat_templates import JINJA_FILES
from runtime.checkpoint.files import (
    QUANTIZATION_FILES,
    WEIGHT_INDEX,
    WEIGHTS,
    is_present,
    missing_weight_files,
    read_optional_json,
)
from runtime.checkpoint.gguf import names
from runtime.checkpoint.gguf.folder import folder_for
from runtime.checkpoint.tokenizer_files import no_tokenizer_json
from runtime.errors import ConfigError

if TYPE_CHECKING:
    from runtime.checkpoint.gguf.remote import Repository

log = logging.getLogger("radixserve")

_ESSENTIAL_FILES = ["tokenizer_config.json", "tokenizer.json"]
_SMALL_FILES = [
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *JINJA_FILES,
    "chat_template.json",
    "processor_config.json",
    "adapter_config.json",
    WEIGHT_INDEX,
    *_ESSENTIAL_FILES,  # last, so that a download which broke off does not look usable
]
_IMAGE_FILES = ["preprocessor_config.json"]
_ABSENT = ".radixserve-absent-v1"  # beside the snapshots: an empty file for each one that the hub does not have


def find_folder(model_path: str, *, with_weights: bool, revision: str | None = None) -> Path:
    """A folder with all but the weights. A cached copy that is complete for the purpose needs no network."""
    path = Path(model_path).expanduser()
    if _is_local(model_path):
        if revision is not None:
            raise ConfigError(f"--revision is for a model on Hugging Face, but {model_path} is a path; leave it out")
        file = _gguf_file(path)
        return folder_for(file) if file else path
    name, has_tag, tag = model_path.partition(":")
    with _explained_failures(name, revision=revision):
        if has_tag:
            return _gguf_repository(name, revision).find_folder(tag)
        return _fetch_small_files(name, with_weights, revision=revision)


def find_tokenizer(tokenizer_path: str) -> Path:
    """The folder that --tokenizer-path names. It needs a tokenizer.json, but no config or weights."""
    folder = Path(tokenizer_path).expanduser()
    if not folder.exists() and not tokenizer_path.startswith((".", "/", "~")):
        with _explained_failures(tokenizer_path, "tokenizer.json"):
            return _fetch_small_files(tokenizer_path, with_weights=False, first_file="tokenizer.json")
    if not (folder / "tokenizer.json").exists():
        raise ConfigError(
            f"--tokenizer-path {tokenizer_path} is not a folder with a tokenizer.json; give one, or a Hugging Face name"
        )
    return folder


def fetch_weights(model_path: str, folder: Path, *, needs_tokenizer: bool = True, revision: str | None = None) -> Path:
    """Complete the folder that `find_folder` returned. For a GGUF model, the complete one is another folder."""
    is_local = _is_local(model_path)
    if needs_tokenizer and not is_local and not (folder / "tokenizer.json").exists():
        raise no_tokenizer_json(model_path)
    if not is_local and (missing := missing_weight_files(folder)):
        name, has_tag, tag = model_path.partition(":")
        with _explained_failures(name, revision=revision):
            if has_tag:
                return _gguf_repository(name, revision).download(tag)
            _fetch(name, folder, missing)
    require_weights(model_path, folder)
    return folder


def require_weights(model_path: str, folder: Path) -> None:
    if missing := missing_weight_files(folder):
        raise ConfigError(f"{model_path} has no {missing[0]}; only safetensors and GGUF weights can be loaded")


def _is_local(model_path: str) -> bool:
    is_file_name = names.is_gguf(model_path) and ":" not in model_path
    return is_file_name or model_path.startswith((".", "/", "~")) or os.path.exists(model_path)


def _gguf_file(path: Path) -> Path | None:
    """The GGUF file that a path stands for. None for a folder of another kind."""
    if not path.is_dir():
        if names.is_gguf(path.name) or _starts_as_gguf(path):
            return path
        raise ConfigError(f"{path} is not a folder or a GGUF file; give one of those, or a Hugging Face model's name")
    if any(is_present(path / name) for name in (WEIGHTS, WEIGHT_INDEX)):
        return None
    models = names.models_among(file.name for file in path.glob("*"))
    if len(models) > 1:
        raise ConfigError(f"{path} holds several GGUF models; give the file of one: {', '.join(models)}")
    return path / models[0] if models else None


def _starts_as_gguf(path: Path) -> bool:
    """Some programs keep their models under hashes."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _gguf_repository(name: str, revision: str | None) -> "Repository":
    from runtime.checkpoint.gguf.remote import Repository

    return Repository(name, revision)


def _fetch_small_files(
    name: str, with_weights: bool, first_file: str = "config.json", revision: str | None = None
) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, first_file, revision=revision)
    if not isinstance(cached, str):
        _reach_hub(name)
    elif _is_usable(name, Path(cached).parent, with_weights):
        _top_up(name, Path(cached).parent)
        return Path(cached).parent
    if "gguf" in name.lower() and first_file == "config.json":  # some have a config, and nothing to go with it
        _gguf_repository(name, revision).ask_for_tag()
    with _no_progress_bars():  # they would bury a refusal
        folder = Path(hf_hub_download(name, first_file, revision=revision)).parent
        # A cached copy is not searched for the first ones: without its own, a quantized model is refused.
        _fetch(name, folder, [*QUANTIZATION_FILES, *_small_files(folder)])
    return folder


def _small_files(folder: Path) -> list[str]:
    """The cached copy of a model that reads only text is complete without the files for images."""
    has_encoder = read_optional_json(folder / "config.json").get("vision_config") is not None
    return [*_IMAGE_FILES, *_SMALL_FILES] if has_encoder else _SMALL_FILES


def _is_usable(name: str, folder: Path, with_weights: bool) -> bool:
    if with_weights and missing_weight_files(folder):
        return False
    return not _unknown_files(name, folder, _ESSENTIAL_FILES)


def _top_up(name: str, folder: Path) -> None:
    """Another program may have filled the cache, and left out files that change the answer."""
    unknown = _unknown_files(name, folder, _small_files(folder))
    if not unknown:
        return
    try:
        with _explained_failures(name), _no_progress_bars():
            _reach_hub(name)
            _fetch(name, folder, unknown)
    except ConfigError as error:
        log.warning(
            "using the cached copy of %s without %s. If the model has any of these, its answers may be wrong: %s",
            name,
            ", ".join(_unknown_files(name, folder, unknown)),
            error,
        )


def _unknown_files(name: str, folder: Path, files: list[str]) -> list[str]:
    """Those that are not in the cache, and that the hub may have."""
    from huggingface_hub import try_to_load_from_cache

    uncached = [file for file in files if try_to_load_from_cache(name, file, revision=folder.name) is None]
    return [file for file in uncached if not _absence_note(folder, file).exists()]


def _absence_note(folder: Path, file: str) -> Path:
    """The client keeps such notes itself, but not of a mirror's answers."""
    return folder.parents[1] / _ABSENT / folder.name / file


def _note_absence(folder: Path, file: str) -> None:
    if file not in (*_IMAGE_FILES, *_SMALL_FILES):
        return  # the name of a weight file comes from the repository, and could lead anywhere
    note = _absence_note(folder, file)
    with suppress(OSError):  # with a read-only cache, the hub is asked again at the next start
        note.parent.mkdir(parents=True, exist_ok=True)
        note.touch()


def _reach_hub(name: str) -> None:
    """Fail at once with no network, where a download would retry for minutes. Any answer will do."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    with suppress(errors.HfHubHTTPError):
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _fetch(name: str, folder: Path, files: list[str]) -> None:
    """Ask for files by name, since not every mirror can list a repository. Absent ones are passed over."""
    from huggingface_hub import errors, hf_hub_download

    for file in files:
        try:
            hf_hub_download(name, file, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            _note_absence(folder, file)
        except errors.LocalEntryNotFoundError as error:  # a mirror's 404 lacks the header that the client looks for
            cause = error.__cause__
            if not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404):
                raise
            _note_absence(folder, file)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    from huggingface_hub import utils

    were_shown = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            utils.enable_progress_bars()


@contextmanager
def _explained_failures(name: str, first_file: str = "config.json", revision: str | None = None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ConfigError:
        raise
    except errors.GatedRepoError:
        raise ConfigError(f"{name} is gated; accept its terms on Hugging Face, and set HF_TOKEN") from None
    except errors.RemoteEntryNotFoundError:
        raise ConfigError(
            f"{name} has no {first_file}; give a model in the format of transformers, or NAME:Q4_K_M for a GGUF file"
        ) from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{name} has no revision {revision}; give --revision a branch, a tag or a commit") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(f"{name} is no folder and no Hugging Face model (a private one needs HF_TOKEN)") from None
    except Exception as error:  # the client passes on the errors of whichever HTTP library it is built on
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"cannot download {name} ({cause}); check the name and the network, or give a folder"
        ) from None
