"""The TCP address's certificate."""

import ssl

from boxd.errors import InvalidConfigError
from boxd.model.config import TlsConfig


class Certificate:
    """Connections that are open keep the certificate that they began with."""

    def __init__(self, config: TlsConfig) -> None:
        self.context = self._current = _load(config)
        self.context.sni_callback = lambda connection, name, _: setattr(connection, "context", self._current)

    def renew(self, config: TlsConfig) -> None:
        """If the files are not valid, it raises, and the old certificate stays."""
        self._current = _load(config)


def _load(config: TlsConfig) -> ssl.SSLContext:
    def no_password() -> str:
        raise InvalidConfigError(
            f"tls.key_file: {config.key_file} is encrypted.", "Give a key with no passphrase, that only boxd can read."
        )

    for key, path in config:
        try:
            open(path, "rb").close()
        except OSError as error:
            raise InvalidConfigError(
                f"tls.{key}: cannot read {path}: {error.strerror}.",
                "Check the path, and that the daemon's user may read it.",
            ) from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.cert_file, config.key_file, no_password)
    except OSError:
        raise InvalidConfigError(
            f"tls: {config.cert_file} and {config.key_file} are not a certificate and its key.",
            "Give both in PEM, with the daemon's own certificate first in its file.",
        ) from None
    return context
