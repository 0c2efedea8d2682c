"""Has the event loop's holds measured while requests are served."""

from starlette.types import ASGIApp, Receive, Scope, Send

from boxd.telemetry.loop_holds import LoopHolds

# A GET of one of these may stay open for days, with nothing to do.
_STREAMS = ("/mcp", "/logs")


def watch_the_loop(app: ASGIApp, holds: LoopHolds) -> ASGIApp:
    """Return the app, with each of its requests counted as work for the daemon."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        holds.start()
        if scope["type"] != "http" or (scope["method"] == "GET" and scope["path"].endswith(_STREAMS)):
            await app(scope, receive, send)
            return

        holds.running += 1
        try:
            await app(scope, receive, send)
        finally:
            holds.running -= 1

    return watched
