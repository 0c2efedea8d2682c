"""The clock of the timeouts, delays and back-offs on the event loop. Code that runs in a thread cannot use it.

It is the event loop's own, which `asyncio.sleep` and `asyncio.timeout` follow too. So whoever makes the loop injects
the clock, and a test on a loop with virtual time passes an hour at once.
"""

import asyncio


def now() -> float:
    """Seconds since some fixed moment. Call it on the event loop."""
    return asyncio.get_running_loop().time()
