"""The clock of every timeout, delay and back-off in the daemon.

It is the event loop's own, which `asyncio.sleep` and `asyncio.timeout` follow too. So whoever makes the loop injects
the clock, and a test on a loop with virtual time passes an hour at once.
"""

import asyncio


def now() -> float:
    """Seconds since some fixed moment. Call it on the event loop."""
    return asyncio.get_running_loop().time()
