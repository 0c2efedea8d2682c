"""Collects the certificates that the host trusts, so that an installer in a sandbox can trust the same ones."""

import re
import ssl
from collections.abc import Iterable

from boxd.errors import InvalidConfigError
from boxd.provision.install.sources import read_text

_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def certificate_bundle(ca_file: str | None, other_files: Iterable[str | None]) -> str:
    """Return one PEM text with the certificates in these files and in the system's bundles. It may be empty.

    `ca_file` is the setting in boxd.toml, and must be readable. Any other file that is missing is skipped.
    """
    if ca_file and "CERTIFICATE" not in (read_text(ca_file) or ""):
        raise InvalidConfigError(
            f"install.ca_file: {ca_file} is not a readable PEM file.", "Correct it in boxd.toml.", phase="install"
        )

    paths = [ca_file, *other_files, ssl.get_default_verify_paths().openssl_cafile, *_SYSTEM_BUNDLES]
    certificates = []
    for path in dict.fromkeys(paths):
        if path:
            # A file may also hold a private key, so only the certificates are copied.
            certificates += _CERTIFICATE.findall(read_text(path) or "")

    return "".join(f"{certificate}\n" for certificate in dict.fromkeys(certificates))
