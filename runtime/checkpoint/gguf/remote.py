"""The GGUF models of a Hugging Face repository. The caller explains the failures of the hub's client."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_download, hf_hub_url, utils

from runtime.checkpoint.gguf import names
from runtime.checkpoint.gguf.folder import RefusedFileError, folder_for, folder_for_heads
from runtime.errors import ConfigError

_FIRST_HEAD_BYTES = 2**25  # twice what Gemma 4's vocabulary takes, which is the largest
_LATER_HEAD_BYTES = 2**21  # the other parts of a split model list only their tensors


class Repository(NamedTuple):
    name: str
    revision: str | None

    def ask_for_tag(self) -> None:
        """Refuse the bare name of a repository that has GGUF models and no other."""
        files = self._files() or []
        if names.models_among(files) and not any(file.endswith(".safetensors") for file in files):
            raise names.refusal(self.name, files, "")

    def find_folder(self, tag: str) -> Path:
        """Unless the model is cached, only its headers are fetched, so that a refusal costs no long download."""
        if cached := self._cached(tag):
            return folder_for(cached)
        with tempfile.TemporaryDirectory() as scratch:
            paths: list[Path] = []
            for file in self._parts(tag):
                path = Path(scratch, Path(file).name)
                self._fetch_head(file, path, _LATER_HEAD_BYTES if paths else _FIRST_HEAD_BYTES)
                paths.append(path)
            try:
                return folder_for_heads(paths)
            except RefusedFileError as error:
                raise RefusedFileError(str(error).replace(scratch, self.name), error.config) from None

    def download(self, tag: str) -> Path:
        paths = [hf_hub_download(self.name, file, revision=self.revision) for file in self._parts(tag)]
        return folder_for(Path(paths[0]))

    def _parts(self, tag: str) -> list[str]:
        if names.is_gguf(tag):
            return names.all_parts(tag)
        if (files := self._files()) is None:
            raise ConfigError(f"the hub cannot list the files of {self.name}; name one, as in {self.name}:FILE.gguf")
        models = names.models_among(files)
        if len(found := names.with_tag(models, tag)) != 1:
            raise names.refusal(self.name, files, tag)
        parts = names.all_parts(found[0])
        if missing := [part for part in parts if part not in files]:
            raise ConfigError(f"{self.name} lacks {missing[0]}, which is a part of this model; choose another")
        return parts

    def _files(self) -> list[str] | None:
        """None if the hub is a mirror that cannot list a repository."""
        try:
            info = HfApi().model_info(self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError:
            return None
        return [sibling.rfilename for sibling in info.siblings or []]

    def _cached(self, tag: str) -> Path | None:
        utils.validate_repo_id(self.name)
        root = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        revision = self.revision or "main"
        reference = root / "refs" / revision
        snapshot = root / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision)
        files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        found = names.with_tag(names.models_among(files), tag)
        is_whole = len(found) == 1 and all((snapshot / part).exists() for part in names.all_parts(found[0]))
        return snapshot / found[0] if is_whole else None

    def _fetch_head(self, file: str, path: Path, num_bytes: int) -> None:
        """The rest of the file becomes a hole, because each tensor must lie inside the file."""
        url = hf_hub_url(self.name, file, revision=self.revision)
        headers = utils.build_hf_headers() | {"range": f"bytes=0-{num_bytes - 1}", "accept-encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        request = get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout)
        with request as response, path.open("wb") as head:
            if response.status_code == 404 and response.headers.get("x-error-code") in (None, "EntryNotFound"):
                raise ConfigError(f"{self.name} has no file {file}; give a tag, as in {self.name}:Q4_K_M")
            utils.hf_raise_for_status(response)
            for chunk in response.iter_bytes():
                head.write(chunk)
                if head.tell() >= num_bytes:  # a mirror may send it all
                    break
            size = response.headers.get("content-range") or response.headers.get("content-length", "")
            total = size.rpartition("/")[2]
            if not total.isdecimal():
                raise ConfigError(f"the hub does not tell the size of {file}; download it, and give its path")
            head.truncate(int(total))
