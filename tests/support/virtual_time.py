"""An event loop whose clock jumps to the next timer whenever there is nothing else to do."""

import asyncio
import selectors


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self):
        super().__init__()
        self.now = 1000.0
        self.busy_threads = 0

    def select(self, timeout=None):
        # Work in a thread takes no virtual time, so the clock stands still until it is done.
        if self.busy_threads and timeout != 0:
            return super().select(None)
        ready = super().select(None if timeout is None else 0)
        if not ready and timeout:
            self.now += timeout
        return ready


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now

    def run_in_executor(self, executor, function, *args):
        future = super().run_in_executor(executor, function, *args)
        self._jumping.busy_threads += 1
        future.add_done_callback(self._thread_done)
        return future

    def _thread_done(self, _):
        self._jumping.busy_threads -= 1
