"""The lifetimes that a caller can ask for a cached prefix."""

from typing import Literal, TypeAlias

TTL: TypeAlias = Literal["5m", "1h"]
TTL_S: dict[TTL, float] = {"5m": 300.0, "1h": 3600.0}
