import pytest

from runtime.checkpoint.gguf import folder as folders
from runtime.checkpoint.gguf.derive import write_folder
from runtime.errors import ConfigError


@pytest.fixture
def derivations(tmp_path_factory, monkeypatch):
    """The folders that were made for GGUF files: in a cache of their own, and in this process, which is quicker."""
    made = []

    def derive(folder, paths, extent):
        made.append(folder)
        try:
            write_folder(folder, paths, heads_only=extent == "heads")
        except folders.RefusedFileError:
            raise
        except ConfigError as error:
            raise folders.RefusedFileError(str(error)) from None

    monkeypatch.setattr(folders, "_derive", derive)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    return made
