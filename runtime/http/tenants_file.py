"""Reads the TOML file of `--tenants`. No error message quotes a key."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, get_args

import msgspec
from msgspec import Meta, Struct

from runtime.errors import ConfigError, suggest

_UTF16_MARKS = b"\xff\xfe", b"\xfe\xff"
_QUOTED_NAME = re.compile(r"(?<=declare |mespace |ble key ).*(?= \(at )")  # in the few errors of tomllib that have one

_AutoCache: TypeAlias = Literal["5m", "1h", "off"]


class TenantEntry(Struct, frozen=True):
    name: str
    keys: Annotated[list[str], Meta(min_length=1)]
    lease_quota_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    share_global: bool = True
    auto_cache: _AutoCache | None = None  # None leaves it to --auto-cache


_SETTINGS = TenantEntry.__struct_fields__


def is_tenant_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= 64 and name.isprintable()


def read_tenants(path: Path) -> list[TenantEntry]:
    """The file may have a byte order mark and any line endings, as editors on Windows save it."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig")
        return _parse(tomllib.loads("\n".join(text.splitlines())))
    except OSError as error:
        raise ConfigError(f"cannot read the tenants file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"the tenants file {path} is not text in UTF-8; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"the tenants file {path} is not valid TOML: {_QUOTED_NAME.sub('...', str(error))}") from None
    except ConfigError as error:
        raise ConfigError(f"in the tenants file {path}, {error}") from None
    except (RecursionError, ValueError):
        raise ConfigError(f"the tenants file {path} is nested too deeply, or has too long a number") from None


def _parse(document: dict[str, Any]) -> list[TenantEntry]:
    tables = document.pop("tenant", None)
    if document or not tables or not isinstance(tables, list):
        # An unknown name may be a key in the wrong place, so only the usual slips are quoted.
        stray = next((f", not {name!r}" for name in document if name.lower() in ("tenant", "tenants", *_SETTINGS)), "")
        raise ConfigError(f"each tenant must be a [[tenant]] table{stray}, and there must be at least one")
    return [_parse_tenant(number, table) for number, table in enumerate(tables, 1)]


def _parse_tenant(number: int, table: object) -> TenantEntry:
    if isinstance(table, dict):
        for name in table:
            if name not in _SETTINGS:
                hint = suggest(name, _SETTINGS) or f"; it may have {', '.join(_SETTINGS)}"
                raise ConfigError(f"tenant {number} has an unknown setting{hint}")
        if table.get("auto_cache", "off") not in get_args(_AutoCache):  # msgspec would quote the value
            raise ConfigError(f'tenant {number}: auto_cache must be "5m", "1h" or "off"')
    try:
        tenant = msgspec.convert(table, TenantEntry)
    except msgspec.ValidationError as error:
        raise ConfigError(f"tenant {number}: {error}".replace("$.", "")) from None
    if not is_tenant_name(tenant.name):
        raise ConfigError(f"tenant {number} needs a name of 1 to 64 printable characters")
    return tenant
