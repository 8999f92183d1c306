"""Checks the keywords of `Engine`, as the command line checks its flags."""

import logging
from typing import Any

import numpy as np

from runtime import logs
from runtime.config import Config
from runtime.errors import ConfigError
from runtime.flags.settings import FlagReader, Given

log = logging.getLogger("radixserve")


def to_config(flags: dict[str, Any]) -> Config:
    reader = FlagReader(Config, from_text=False)
    given = []
    for keyword, value in flags.items():
        flag = reader.find(keyword.replace("_", "-"))
        if flag is None:
            hint = reader.suggest(keyword, as_keyword=True) or "; see radixserve --help"
            raise ConfigError(f"Engine has no keyword {keyword!r}{hint}")
        given.append(Given(keyword, flag, value.item() if isinstance(value, np.generic) else value))
    values, notices = reader.read(given)
    config = Config(**values)
    for notice in notices:
        logs.share_with_host(config.log_level if "log_level" in flags else None)
        log.warning("%s", notice)
    return config
