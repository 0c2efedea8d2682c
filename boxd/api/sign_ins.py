"""Links that work once, and the admin tokens that browsers get for them. None outlasts the daemon.

The page sends its token as a header. A cookie would go to the host's other ports too, and with forged requests.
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

LINK_SEC, SIGN_IN_SEC = 300, 12 * 3600
# Of each. Past that, the oldest ends.
_MOST = 100
_AGAIN = "Run `boxd console` for a new one."


@dataclass(frozen=True)
class _Link:
    made_at: float
    # The token that asked for it, and whose revocation ends it.
    maker: str | None
    uid: int | None


@dataclass(frozen=True)
class _SignIn:
    token: Token
    maker: str | None
    timer: asyncio.TimerHandle


class SignIns:
    def __init__(self, changes: Changes) -> None:
        # Where the daemon listens for the console alone, so that no stored token is good there.
        self.own_address: tuple[str, int] | None = None
        self._changes = changes
        self._links: dict[bytes, _Link] = {}
        self._sign_ins: dict[bytes, _SignIn] = {}

    def make_link(self, maker: str | None, uid: int | None) -> str:
        code = secrets.token_urlsafe(32)
        self._links = dict([*self._links.items(), (_hash(code), _Link(time.time(), maker, uid))][-_MOST:])
        return code

    def redeem(self, code: str, browsers_uid: Callable[[], int | None]) -> tuple[Token, str]:
        link = self._links.get(_hash(code))
        if link is None or time.time() > link.made_at + LINK_SEC:
            raise UnauthorizedError("This sign-in link has been used, or has expired.", _AGAIN)
        if link.uid is not None and browsers_uid() not in (link.uid, 0):
            raise UnauthorizedError(
                "This sign-in link is for another user's browser.",
                "Run `boxd console --no-browser` for one that is not.",
            )
        del self._links[_hash(code)]
        if len(self._sign_ins) >= _MOST:
            self.sign_out(next(iter(self._sign_ins.values())).token.name)
        # No stored token can have this name.
        token, secret = Token(f"console:{secrets.token_hex(4)}", "admin", time.time()), secrets.token_urlsafe(32)
        timer = asyncio.get_running_loop().call_later(SIGN_IN_SEC, self.sign_out, token.name)
        self._sign_ins[_hash(secret)] = _SignIn(token, link.maker, timer)
        return token, secret

    def token(self, secret: str) -> Token | None:
        found = self._sign_ins.get(_hash(secret))
        # The timer stands still while a laptop sleeps.
        return found.token if found and time.time() < found.token.created_at + SIGN_IN_SEC else None

    def has(self, name: str) -> bool:
        return any(each.token.name == name for each in self._sign_ins.values())

    def sign_out(self, name: str) -> None:
        """End a sign-in. The reconciler closes all that its token has open, and calls `end`."""
        self._changes.publish(TokenEnded(name))

    def end(self, name: str) -> None:
        """That token's own sign-in, and all that it has asked for."""
        self._links = {key: link for key, link in self._links.items() if link.maker != name}
        for key in [key for key, each in self._sign_ins.items() if each.token.name == name]:
            self._sign_ins.pop(key).timer.cancel()
        for each in [each for each in self._sign_ins.values() if each.maker == name]:
            self.sign_out(each.token.name)


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
