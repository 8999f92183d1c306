"""Who is calling. The tenant comes from the key alone, and no message ever quotes a key."""

import difflib
import hashlib
import hmac
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from runtime.config import Config
from runtime.errors import ConfigError, InvalidRequestError
from runtime.protocols.caller import DEFAULT_TENANT, Caller

_KEY = re.compile(r"[!-~]+")  # what an HTTP header can carry unchanged


class _Tenant(Struct, frozen=True):
    name: str
    keys: Annotated[list[str], Meta(min_length=1)]
    lease_quota_tokens: Annotated[int, Meta(ge=0)] | None = None
    share_global: bool = True


class Tenants:
    """The keys of a server: `--api-key`, `--tenants` and `--admin-api-key`."""

    def __init__(self, config: Config) -> None:
        tenants = _read(Path(config.tenants).expanduser()) if config.tenants is not None else []
        if config.api_key is not None:
            tenants.append(_Tenant(DEFAULT_TENANT, [config.api_key]))
        self.keyless = not tenants
        self.quotas = {each.name: each.lease_quota_tokens for each in tenants if each.lease_quota_tokens is not None}
        self._by_name: dict[str, Caller] = {}
        self._by_digest: dict[bytes, Caller] = {}
        for tenant in tenants:
            if tenant.name in self._by_name:
                raise ConfigError(f"two tenants are named {tenant.name!r} (--api-key is the tenant 'default')")
            self._by_name[tenant.name] = Caller(tenant.name, share_global=tenant.share_global)
            for key in tenant.keys:
                self._add(key, self._by_name[tenant.name], f"a key of the tenant {tenant.name!r}")
        if config.admin_api_key is not None:
            if config.admin_api_key == config.api_key:
                del self._by_digest[_digest(config.admin_api_key)]
            self._add(config.admin_api_key, Caller(is_admin=True), "--admin-api-key")
        self._anybody = Caller(is_admin=config.admin_api_key is None) if self.keyless else None

    def identify(self, keys: Iterable[str]) -> Caller | None:
        """The owner of the first known one of these keys. Time tells nothing about how near a wrong key came."""
        for key in keys:
            given = _digest(key)
            owners = [caller for digest, caller in self._by_digest.items() if hmac.compare_digest(digest, given)]
            if owners:
                return owners[0]
        return self._anybody

    def named(self, name: str) -> Caller:
        """For code in this process, which is trusted to say who it acts for."""
        if not _is_name(name):
            raise InvalidRequestError("tenant: expected a name of 1 to 64 printable characters")
        return self._by_name.get(name) or Caller(name)

    def _add(self, key: str, caller: Caller, what: str) -> None:
        if not _KEY.fullmatch(key):
            raise ConfigError(f"{what} is empty, or has a space or a character outside ASCII")
        owner = self._by_digest.setdefault(_digest(key), caller)
        if owner is not caller:
            raise ConfigError(f"{what} is also a key of the tenant {owner.tenant!r}; give each its own")


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""


def _is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= 64 and name.isprintable()


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _read(path: Path) -> list[_Tenant]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return _parse(tomllib.loads("\n".join(text.splitlines())))
    except OSError as error:
        raise ConfigError(f"cannot read the tenants file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"the tenants file {path} is not text in UTF-8; save it in that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"the tenants file {path} is not valid TOML: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"in the tenants file {path}, {error}") from None


def _parse(document: dict[str, Any]) -> list[_Tenant]:
    tables = document.pop("tenant", None)
    if document or not tables or not isinstance(tables, list):
        stray = f", not {next(iter(document))!r}" if document else ""
        raise ConfigError(f"each tenant must be a [[tenant]] table{stray}, and there must be at least one")
    tenants = []
    for number, table in enumerate(tables, 1):
        for name in table if isinstance(table, dict) else ():
            if name not in _Tenant.__struct_fields__:
                hint = (
                    suggest(name, _Tenant.__struct_fields__) or f"; it may have {', '.join(_Tenant.__struct_fields__)}"
                )
                raise ConfigError(f"tenant {number} has the unknown setting {name!r}{hint}")
        try:
            tenant = msgspec.convert(table, _Tenant)
        except msgspec.ValidationError as error:
            raise ConfigError(f"tenant {number}: {error}".replace("$.", "")) from None
        if not _is_name(tenant.name):
            raise ConfigError(f"tenant {number} needs a name of 1 to 64 printable characters")
        tenants.append(tenant)
    return tenants
