"""Finds out who is calling. The tenant comes from the API key alone, and no message ever quotes a key."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from pathlib import Path

from radix.ttl import TTL
from runtime.config import Config
from runtime.errors import ConfigError, InvalidRequestError
from runtime.http.tenants_file import TenantEntry, is_tenant_name, read_tenants
from runtime.protocols.caller import DEFAULT_TENANT, Caller

_KEY = re.compile(r"[!-~]+")  # what an HTTP header can carry unchanged


class Tenants:
    """The keys of a server: `--api-key`, `--tenants` and `--admin-api-key`."""

    def __init__(self, config: Config) -> None:
        tenants = read_tenants(Path(config.tenants).expanduser()) if config.tenants is not None else []
        if config.api_key is not None:
            tenants.append(TenantEntry(DEFAULT_TENANT, [config.api_key]))
        self.keyless = not tenants
        self.quotas = {each.name: each.lease_quota_tokens for each in tenants if each.lease_quota_tokens is not None}
        self._entries = {each.name: each for each in tenants}
        self._auto_cache = config.auto_cache
        self._by_name: dict[str, Caller] = {}
        self._by_digest: dict[bytes, Caller] = {}
        for tenant in tenants:
            if tenant.name in self._by_name:
                raise ConfigError(f"two tenants are named {tenant.name!r} (--api-key is the tenant 'default')")
            caller = Caller(tenant.name, share_global=tenant.share_global, auto_cache=self._auto_cache_of(tenant.name))
            self._by_name[tenant.name] = caller
            for key in tenant.keys:
                self._add(key, caller, f"a key of the tenant {tenant.name!r}")
        default_ttl = self._auto_cache_of(DEFAULT_TENANT)
        if config.admin_api_key is not None:
            if config.admin_api_key == config.api_key:  # one key for both: it is the admin's
                del self._by_digest[_digest(config.admin_api_key)]
            self._add(config.admin_api_key, Caller(is_admin=True, auto_cache=default_ttl), "--admin-api-key")
        # With no tenants, anybody may call, and is also the admin unless there is a key for that.
        self._anybody = Caller(is_admin=config.admin_api_key is None, auto_cache=default_ttl) if self.keyless else None

    def identify(self, keys: Iterable[str]) -> Caller | None:
        """The owner of the first of these keys that is known. The time taken does not reveal how near a guess came."""
        for key in keys:
            given = _digest(key)
            owners = [caller for digest, caller in self._by_digest.items() if hmac.compare_digest(digest, given)]
            if owners:
                return owners[0]
        return self._anybody

    def count(self) -> int:
        """How many tenants can call. The admin acts as the default one, and so does anybody on a keyless server."""
        return len({caller.tenant for caller in self._by_digest.values()}) or 1

    def count_own_auto_cache(self) -> int:
        """How many tenants have a setting that differs from `--auto-cache`."""
        return sum(caller.auto_cache != self._auto_cache for caller in self._by_name.values())

    def named(self, name: str) -> Caller:
        """For code in this process, which is trusted to say who it acts for."""
        if not is_tenant_name(name):
            raise InvalidRequestError("tenant: expected a name of 1 to 64 printable characters")
        return self._by_name.get(name) or Caller(name, auto_cache=self._auto_cache)

    def update(self, fresh: "Tenants") -> str:
        """Take over the tenants of `fresh`, and say what changed. Call it on the thread that asks for them."""
        assert not fresh.keyless
        old, new = self._entries, fresh._entries
        changes = {
            "added": new.keys() - old.keys(),
            "removed": old.keys() - new.keys(),
            "changed": {name for name in old.keys() & new.keys() if old[name] != new[name]},
        }
        # A removed tenant keeps its quota, because its open requests may still ask for leases.
        self.quotas = {name: quota for name, quota in self.quotas.items() if name not in new} | fresh.quotas
        self._entries = new
        self._by_name = fresh._by_name
        self._by_digest = fresh._by_digest
        return "; ".join(f"{verb} {sorted(names)}" for verb, names in changes.items() if names) or "nothing changed"

    def _auto_cache_of(self, name: str) -> TTL | None:
        entry = self._entries.get(name)
        if entry is None or entry.auto_cache is None:
            return self._auto_cache
        return None if entry.auto_cache == "off" else entry.auto_cache

    def _add(self, key: str, caller: Caller, what: str) -> None:
        if not _KEY.fullmatch(key):
            raise ConfigError(f"{what} is empty, or has a space or a character outside ASCII")
        owner = self._by_digest.setdefault(_digest(key), caller)
        if owner is not caller:
            raise ConfigError(f"{what} is also a key of the tenant {owner.tenant!r}; give each its own")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
