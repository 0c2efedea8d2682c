"""Loads the certificate of the daemon's TCP address, and replaces it while the daemon runs."""

import ssl

from boxd.errors import InvalidConfigError
from boxd.model.config import TlsConfig


class Certificate:
    """A certificate that can be renewed. Connections that are open keep the one that they began with.

    The web server holds on to `context` for good. So each handshake begins there, and is switched to the latest one.
    """

    def __init__(self, config: TlsConfig) -> None:
        self.context = _load_context(config)
        self.context.sni_callback = self._switch_to_latest
        self._latest = self.context

    def renew(self, config: TlsConfig) -> None:
        """Load the files again. If they are not valid, this raises, and the old certificate stays in use."""
        self._latest = _load_context(config)

    def _switch_to_latest(self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _context: object) -> None:
        connection.context = self._latest


def _load_context(config: TlsConfig) -> ssl.SSLContext:
    # OpenSSL's errors do not say which of the files is at fault.
    _require_readable("cert_file", config.cert_file)
    _require_readable("key_file", config.key_file)

    # Without this, OpenSSL would ask for the passphrase on the terminal.
    def refuse_passphrase() -> str:
        raise InvalidConfigError(
            f"tls.key_file: {config.key_file} is encrypted.", "Give a key with no passphrase, that only boxd can read."
        )

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.cert_file, config.key_file, refuse_passphrase)
    except OSError:
        raise InvalidConfigError(
            f"tls: {config.cert_file} and {config.key_file} are not a certificate and its key.",
            "Give both in PEM, with the daemon's own certificate first in its file.",
        ) from None
    return context


def _require_readable(setting: str, path: str) -> None:
    try:
        open(path, "rb").close()
    except OSError as error:
        raise InvalidConfigError(
            f"tls.{setting}: cannot read {path}: {error.strerror}.",
            "Check the path, and that the daemon's user may read it.",
        ) from None
