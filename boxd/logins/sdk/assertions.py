"""Signs the assertions with which a client proves that it has its private key (RFC 7523)."""

import secrets
import time

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from boxd.errors import InvalidSpecError
from boxd.tasks import in_thread

_LIFETIME_SEC = 300
_ALGORITHMS_BY_CURVE = {"secp256r1": "ES256", "secp384r1": "ES384", "secp521r1": "ES512"}


class AssertionSigner:
    """A client's private key. Making one blocks, since an RSA key takes a while to check."""

    def __init__(self, client_id: str, pem: str) -> None:
        self._client_id = client_id
        try:
            key = load_pem_private_key(pem.encode(), password=None)
        except (ValueError, TypeError, UnsupportedAlgorithm):
            raise _unusable_key_error() from None

        if isinstance(key, rsa.RSAPrivateKey):
            self._algorithm = "RS256"
        elif isinstance(key, ed25519.Ed25519PrivateKey):
            self._algorithm = "EdDSA"
        elif isinstance(key, ec.EllipticCurvePrivateKey) and key.curve.name in _ALGORITHMS_BY_CURVE:
            self._algorithm = _ALGORITHMS_BY_CURVE[key.curve.name]
        else:
            raise _unusable_key_error()
        self._key = key

    async def sign(self, audience: str) -> str:
        now = int(time.time())
        claims = {
            "iss": self._client_id,
            "sub": self._client_id,
            "aud": audience,
            "jti": secrets.token_urlsafe(16),
            "iat": now,
            "exp": now + _LIFETIME_SEC,
        }
        return await in_thread(jwt.encode, claims, self._key, self._algorithm)


def _unusable_key_error() -> InvalidSpecError:
    return InvalidSpecError(
        "oauth.private_key: it is not an RSA, NIST EC or Ed25519 key in PEM form, without a password.",
        "Store the key's file with `boxd secret set NAME < FILE`, and write ${secret:NAME} there.",
    )
