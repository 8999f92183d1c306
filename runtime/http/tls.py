"""Checks the certificate and key for HTTPS, so that a mistake in them shows before the model is loaded."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from runtime.config import Config
from runtime.errors import ConfigError


class TlsFiles(NamedTuple):
    certificate: Path | None = None  # None for plain HTTP
    key: Path | None = None  # None if the certificate's file holds the key


def checked_tls_files(config: Config) -> TlsFiles:
    if config.ssl_certfile is None:
        if config.ssl_keyfile is not None:
            raise ConfigError("--ssl-keyfile needs --ssl-certfile, the certificate that the key belongs to")
        return TlsFiles()
    certificate = _readable("--ssl-certfile", config.ssl_certfile)
    key = None if config.ssl_keyfile is None else _readable("--ssl-keyfile", config.ssl_keyfile)
    _load(certificate, key)
    return TlsFiles(certificate, key)


def _readable(flag: str, name: str) -> Path:
    if not name:
        raise ConfigError(f"{flag} is empty; name a PEM file, or leave the flag out")
    path = Path(name).expanduser()
    try:
        path.open("rb").close()
    except OSError as error:
        raise ConfigError(f"cannot read {flag} {name}: {error.strerror}") from None
    return path


def _load(certificate: Path, key: Path | None) -> None:
    def refuse_passphrase() -> NoReturn:
        """Without this, OpenSSL would wait for one on the terminal."""
        raise ConfigError(f"the key in {key or certificate} is encrypted; give a copy made by `openssl pkey -in FILE`")

    # OpenSSL has the same words for a bad certificate and a bad key, so the certificate is first read alone.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_verify_locations(certificate)
    except ssl.SSLError:
        raise ConfigError(f"--ssl-certfile {certificate} holds no certificate in PEM format") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            problem = f"the key in {key or certificate} is not that of the first certificate in {certificate}"
        elif error.reason:
            problem = f"OpenSSL refuses {certificate} or its key ({error.reason})"
        else:
            problem = f"{key or certificate} holds no private key in PEM format"
        raise ConfigError(f"{problem}; check --ssl-certfile and --ssl-keyfile") from None
