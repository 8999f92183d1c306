"""llama.cpp's n-gram drafts, by short names: KIND:MATCH:LENGTH drafts LENGTH tokens after a match of MATCH."""

import re

_MAPS = ("simple", "map-k", "map-k4v")

# On the editing task these needed the fewest rows for their steps. The first suits 16-bit weights, the second Q4_K_M.
LIKELY_BEST = ("map-k:3:7", "map-k:3:15")
GRID = (
    "--spec-default",
    "--spec-type ngram-cache",
    *(f"{kind}:{match}:{length}" for kind in (*_MAPS, "mod") for match in (2, 3, 5) for length in (3, 7, 11, 15, 31)),
)


def flags_of(name: str) -> str:
    """Flags of its own are passed on as they are."""
    if name.startswith("-"):
        return name
    parts = re.fullmatch(rf"({'|'.join(_MAPS)}|mod):(\d+):(\d+)", name)
    if not parts:
        raise SystemExit(f"{name!r} is not KIND:MATCH:LENGTH, like mod:4:7; the kinds are {', '.join(_MAPS)} and mod")
    kind, match, length = parts.groups()
    settings = {"n-match": match, "n-min": 1, "n-max": length} if kind == "mod" else {"size-n": match, "size-m": length}
    flags = (f"--spec-ngram-{kind}-{setting} {value}" for setting, value in settings.items())
    return f"--spec-type ngram-{kind} {' '.join(flags)}"
