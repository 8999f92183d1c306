"""Stored responses, in SQLite. One thread uses it, and each call is one transaction.

- The items of a tenant's conversations form a tree. An item's key is a hash of its parent's key and its own bytes, so a
  turn adds only what is new, whether it names the previous response or sends the whole history again.
- A response points at its last item. An item stays while any response lies beyond it, so ending one breaks no other.
- Each tenant has a share of the bytes, and makes room only by losing its own oldest responses.
- What is read is checked against its hash. A damaged file is replaced by an empty one.
"""

import hashlib
import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from runtime.storage.folder import private

log = logging.getLogger("radixserve")

T = TypeVar("T")

SUBFOLDER = "radixserve-responses-v1"  # a later format gets another name, so that each release finds only its own
_FILE = "responses.sqlite"
_ROW_BYTES = 1024  # what a row is charged beside its body: its keys, its entries in the indexes, and slack in its page

_TRIGGERS = "".join(
    f"""
    CREATE TRIGGER IF NOT EXISTS {table}_{action} AFTER {action} ON {table} BEGIN
        INSERT INTO usage VALUES ({row}.tenant, {sign}(length({row}.body) + {_ROW_BYTES}))
        ON CONFLICT (tenant) DO UPDATE SET num_bytes = num_bytes + excluded.num_bytes;
    END;
    """
    for table in ("items", "responses")
    for action, row, sign in (("INSERT", "new", "+"), ("DELETE", "old", "-"))
)
_SCHEMA = f"""
    PRAGMA page_size = 1024;
    PRAGMA auto_vacuum = FULL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS items (key BLOB UNIQUE, parent BLOB, name BLOB, tenant TEXT, body BLOB);
    CREATE INDEX IF NOT EXISTS children ON items (parent);
    CREATE INDEX IF NOT EXISTS names ON items (name);
    CREATE TABLE IF NOT EXISTS responses (
        name BLOB UNIQUE, tenant TEXT, stored_at REAL, last_input BLOB, last_item BLOB, body BLOB
    );
    CREATE INDEX IF NOT EXISTS ends ON responses (last_item);
    CREATE INDEX IF NOT EXISTS ages ON responses (stored_at);
    CREATE INDEX IF NOT EXISTS owners ON responses (tenant);
    CREATE TABLE IF NOT EXISTS usage (tenant TEXT PRIMARY KEY, num_bytes INTEGER);
    {_TRIGGERS}
    PRAGMA user_version = 1;
    COMMIT;
"""


class StoredItem(NamedTuple):
    id: str | None  # by which a later request may refer to it
    body: bytes


class DamagedError(sqlite3.DatabaseError):
    pass


class Tables:
    """The operations of one transaction. Each reaches only what belongs to the tenant that it is given."""

    def __init__(self, connection: sqlite3.Connection, now_s: float) -> None:
        self._run = connection.execute
        self._now_s = now_s

    def add(
        self, tenant: str, id: str, body: bytes, items: Sequence[StoredItem], num_inputs: int, share_bytes: int
    ) -> bool:
        """False if the response, with its whole conversation, is more than the share."""
        body = zlib.compress(body, 1)  # it repeats the tools and the instructions
        if sum(len(each) + _ROW_BYTES for each in (body, *(item.body for item in items))) > share_bytes:
            return False
        keys = [_root(tenant)]
        for item in items:
            keys.append(_key(keys[-1], item.body))
        for index in reversed(range(len(items))):
            item = items[index]
            row = keys[index + 1], keys[index], item.id and _name(tenant, item.id), tenant, item.body
            if not self._run("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?, ?)", row).rowcount:
                break  # then all before it are there too
        response = _name(tenant, id), tenant, self._now_s, keys[num_inputs], keys[-1], body
        self._run("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", response)
        self._trim(share_bytes)
        return True

    def response(self, tenant: str, id: str) -> bytes | None:
        row = self._run("SELECT body FROM responses WHERE name = ?", [_name(tenant, id)]).fetchone()
        try:
            return zlib.decompress(row[0]) if row else None
        except (zlib.error, TypeError):
            raise DamagedError("a response fails its checksum") from None

    def conversation(self, tenant: str, id: str, *, with_output: bool) -> list[tuple[bytes, bytes]] | None:
        """The key and the body of each item, from the first on."""
        row = self._run("SELECT last_input, last_item FROM responses WHERE name = ?", [_name(tenant, id)]).fetchone()
        if row is None:
            return None
        key = row[with_output]
        root = _root(tenant)
        items = []
        while key != root:
            parent, body = _checked(self._run("SELECT key, parent, body FROM items WHERE key = ?", [key]).fetchone())
            items.append((key, body))
            key = parent
        return items[::-1]

    def items(self, tenant: str, ids: Iterable[str], max_bytes: int) -> dict[str, bytes]:
        """Those that are found, until they are too large. Of namesakes it is the oldest: a client's copy has less."""
        found = {}
        for id in ids:
            query = "SELECT key, parent, body FROM items WHERE name = ? ORDER BY rowid LIMIT 1"
            if row := self._run(query, [_name(tenant, id)]).fetchone():
                _, found[id] = _checked(row)
                max_bytes -= len(found[id])
                if max_bytes < 0:
                    break
        return found

    def delete(self, tenant: str, id: str) -> bool:
        return self._delete("name = ?", _name(tenant, id))

    def expire(self, ttl_s: float) -> None:
        self._delete("stored_at <= ?", self._now_s - ttl_s)

    def _trim(self, share_bytes: int) -> None:
        """Others than the writer are over their share only if that has shrunk, by a flag or by new tenants."""
        while row := self._run("SELECT tenant FROM usage WHERE num_bytes > ?", [share_bytes]).fetchone():
            if not self._delete("rowid = (SELECT min(rowid) FROM responses WHERE tenant = ?)", row[0]):
                raise DamagedError("a tenant has items, but no response")

    def _delete(self, condition: str, value: object) -> bool:
        rows = self._run(f"SELECT rowid, last_item FROM responses WHERE {condition}", [value]).fetchall()
        for rowid, key in rows:
            self._run("DELETE FROM responses WHERE rowid = ?", [rowid])
            while unused := self._run(
                "SELECT parent FROM items WHERE key = :key"
                " AND NOT EXISTS (SELECT 1 FROM items WHERE parent = :key)"
                " AND NOT EXISTS (SELECT 1 FROM responses WHERE last_item = :key)",
                {"key": key},
            ).fetchone():
                self._run("DELETE FROM items WHERE key = ?", [key])
                (key,) = unused
        return bool(rows)


class Database:
    """A file is opened for each transaction, so somebody may remove it at any time."""

    def __init__(self, cache_dir: str | None, ttl_s: float) -> None:
        self._path = None if cache_dir is None else Path(cache_dir).expanduser().absolute() / SUBFOLDER / _FILE
        self._ttl_s = ttl_s
        self._memory = _connect(":memory:")  # with a file, it stays empty, and stands in until there is one

    def transact(self, work: Callable[[Tables], T], creates: bool) -> T:
        """Only work that `creates` may add anything. Raises `sqlite3.Error` or `OSError` if the disk fails."""
        if self._path is None or not (creates or self._path.exists()):
            return self._transact(self._memory, work)
        try:
            return self._transact_in(self._path, work)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite's message may quote the damage
            if not _shows_damage(error):
                raise
            log.warning("%s is damaged, so all stored responses are dropped: %s", self._path, error)
        self._path.unlink(missing_ok=True)
        return self._transact_in(self._path, work)

    def _transact_in(self, path: Path, work: Callable[[Tables], T]) -> T:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(private(os.fspath(path), os.O_WRONLY | os.O_CREAT))  # SQLite gives its journal the same mode
        with closing(_connect(path)) as connection:
            return self._transact(connection, work)

    def _transact(self, connection: sqlite3.Connection, work: Callable[[Tables], T]) -> T:
        tables = Tables(connection, time.time())
        with connection:
            tables.expire(self._ttl_s)
        with connection:
            return work(tables)


def _connect(path: str | Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, check_same_thread=False)
    try:
        connection.execute("PRAGMA secure_delete = ON")  # what is deleted is prompt text
        if not connection.execute("PRAGMA user_version").fetchone()[0]:
            connection.executescript(_SCHEMA)
    except BaseException:
        connection.close()
        raise
    return connection


def _shows_damage(error: Exception) -> bool:
    """Anything but trouble around the file, such as a full disk or a lock. A plain error means a spoilt schema."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)


def _checked(row: tuple[bytes, bytes, bytes] | None) -> tuple[bytes, bytes]:
    """The parent and the body in a row of a key, a parent and a body."""
    if row is None or not all(isinstance(each, bytes) for each in row) or row[0] != _key(row[1], row[2]):
        raise DamagedError("an item is missing, or fails its checksum")
    return row[1], row[2]


def _root(tenant: str) -> bytes:
    return hashlib.sha256(tenant.encode()).digest()


def _key(parent: bytes, body: bytes) -> bytes:
    return hashlib.sha256(parent + body).digest()


def _name(tenant: str, id: str) -> bytes:
    return _key(_root(tenant), id.encode())
