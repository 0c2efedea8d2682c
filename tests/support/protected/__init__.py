"""A remote MCP server that wants OAuth, and its authorization server on another origin. Both run in threads.

    with protected_server() as far:
        callback = approve(address, user="alice")   # what a person and their browser do
        far.url                                     # the MCP endpoint, with the tools `whoami` and `write`
        far.issuer.expire_access_tokens()
        far.seen, far.issuer.seen                   # every request that each origin has received

`python -m tests.support.protected` serves both until it is interrupted.
"""

import contextlib
import re
from urllib.parse import urljoin

import httpx2

from tests.support.protected.issuer import AuthorizationServer
from tests.support.protected.resource import ProtectedServer


@contextlib.contextmanager
def protected_server(**issuer_options):
    """Gives a `ProtectedServer`. The options are those of `AuthorizationServer`."""
    with AuthorizationServer(**issuer_options) as issuer, ProtectedServer(issuer) as server:
        yield server


def approve(address, user="alice", decision="allow"):
    """Fills in the consent page without a browser. Gives the address that a browser would then be sent to."""
    with httpx2.Client(trust_env=False, verify=False) as http:
        page = http.get(address)
        assert page.status_code == 200, page.text
        form = {"ticket": re.search(r'name="ticket" value="(.*?)"', page.text)[1], "user": user, "decision": decision}
        return http.post(urljoin(address, "/consent"), data=form).headers["Location"]
