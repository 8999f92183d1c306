"""The process that reads a GGUF file's metadata. See `folder.py` for why there is one."""

import json
import resource
import sys
from contextlib import suppress
from pathlib import Path

from runtime.checkpoint.gguf.derive import write_folder
from runtime.checkpoint.gguf.folder import REFUSED, RefusedFileError
from runtime.errors import ConfigError

# The last guard against a header that takes more memory than any real one. The largest needs under half of this.
_MAX_BYTES = 1_600_000_000

if __name__ == "__main__":
    with suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    extent, folder, *paths = sys.argv[1:]
    try:
        write_folder(Path(folder), [Path(path) for path in paths], heads_only=extent == "heads")
    except ConfigError as error:
        print(json.dumps([str(error), error.config if isinstance(error, RefusedFileError) else None]))
        sys.exit(REFUSED)
