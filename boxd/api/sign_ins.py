"""The console's sign-in links, and the admin tokens that browsers get for them. None outlasts the daemon.

The page sends its token as a header. A cookie would also be sent to the host's other ports, and with forged requests.
"""

import asyncio
import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from boxd.errors import UnauthorizedError
from boxd.registry.changes import Changes, TokenEnded
from boxd.store import Token

LINK_SEC = 300
SIGN_IN_SEC = 12 * 3600
# Past these numbers, the oldest one ends.
_MAX_LINKS = 100
_MAX_SIGN_INS = 100
_SECRET_BYTES = 32
_ROOT_UID = 0


@dataclass(frozen=True)
class _Link:
    """A link that has not been used yet."""

    made_at: float
    # The name of the token that asked for the link. Revoking that token ends the link.
    maker: str | None
    # If this is set, only a browser of that user or of root may use the link.
    uid: int | None


@dataclass(frozen=True)
class _SignIn:
    """A browser that has signed in."""

    token: Token
    # The maker of its link. Revoking that token ends the sign-in too.
    maker: str | None
    expiry: asyncio.TimerHandle


class SignIns:
    """The links that are still good, and the browsers that are signed in. A link works once."""

    def __init__(self, changes: Changes) -> None:
        # The address at which the daemon listens for the console alone, if it has one. No stored token is good there.
        self.own_address: tuple[str, int] | None = None
        self._changes = changes
        # Both are keyed by the digest of their secret, and have the oldest first.
        self._links: dict[bytes, _Link] = {}
        self._sign_ins: dict[bytes, _SignIn] = {}

    def make_link(self, maker: str | None, uid: int | None) -> str:
        """Make a link for the token named `maker`, and return its code."""
        if len(self._links) >= _MAX_LINKS:
            oldest = next(iter(self._links))
            del self._links[oldest]
        code = secrets.token_urlsafe(_SECRET_BYTES)
        self._links[_digest(code)] = _Link(time.time(), maker, uid)
        return code

    def redeem(self, code: str, find_browsers_uid: Callable[[], int | None]) -> tuple[Token, str]:
        """Use up a link's code, and return a new admin token and its secret."""
        link = self._links.get(_digest(code))
        if link is None or time.time() > link.made_at + LINK_SEC:
            raise UnauthorizedError(
                "This sign-in link has been used, or has expired.", "Run `boxd console` for a new one."
            )
        if link.uid is not None and find_browsers_uid() not in (link.uid, _ROOT_UID):
            raise UnauthorizedError(
                "This sign-in link is for another user's browser.",
                "Run `boxd console --no-browser` for one that is not.",
            )
        del self._links[_digest(code)]

        if len(self._sign_ins) >= _MAX_SIGN_INS:
            oldest = next(iter(self._sign_ins.values()))
            self.sign_out(oldest.token.name)

        # No stored token can have this name, since a colon is not allowed in theirs.
        token = Token(f"console:{secrets.token_hex(4)}", "admin", time.time())
        secret = secrets.token_urlsafe(_SECRET_BYTES)
        expiry = asyncio.get_running_loop().call_later(SIGN_IN_SEC, self.sign_out, token.name)
        self._sign_ins[_digest(secret)] = _SignIn(token, link.maker, expiry)
        return token, secret

    def find_token(self, secret: str) -> Token | None:
        """Return the token that a browser has shown, if it is valid."""
        sign_in = self._sign_ins.get(_digest(secret))
        if sign_in is None:
            return None
        # The expiry's timer stands still while a laptop sleeps, so the wall clock is checked too.
        has_expired = time.time() >= sign_in.token.created_at + SIGN_IN_SEC
        return None if has_expired else sign_in.token

    def is_signed_in(self, name: str) -> bool:
        """Whether the token of this name is a browser's."""
        return any(sign_in.token.name == name for sign_in in self._sign_ins.values())

    def sign_out(self, name: str) -> None:
        """End a sign-in. The reconciler closes all that its token has open, and calls `end`."""
        self._changes.publish(TokenEnded(name))

    def end(self, name: str) -> None:
        """Forget a token that has ended: its own sign-in, its links, and the sign-ins that came of its links."""
        self._links = {digest: link for digest, link in self._links.items() if link.maker != name}

        for digest, sign_in in list(self._sign_ins.items()):
            if sign_in.token.name == name:
                sign_in.expiry.cancel()
                del self._sign_ins[digest]

        dependent = [sign_in for sign_in in self._sign_ins.values() if sign_in.maker == name]
        for sign_in in dependent:
            self.sign_out(sign_in.token.name)


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
