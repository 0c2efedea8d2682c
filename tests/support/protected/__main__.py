"""Serves the protected server by hand, and prints its URL."""

import argparse
import contextlib
import threading

from tests.support.protected import protected_server

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lifetime", type=int, default=3600, help="the seconds for which an access token works")
parser.add_argument("--no-registration", action="store_true", help="refuse dynamic registration")
parser.add_argument("--client", nargs="+", metavar="WORD", help="register a client: ID [SECRET [REDIRECT_URI...]]")
options = parser.parse_args()

with protected_server(lifetime_sec=options.lifetime, allows_registration=not options.no_registration) as server:
    if options.client:
        server.issuer.add_client(*options.client[:2], redirect_uris=options.client[2:])
    print(server.url, flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()
