"""Finds the objects that only a garbage collection would free."""

import contextlib
import gc


@contextlib.contextmanager
def garbage_types():
    """Gives a set, which after the block has the types of the garbage that the block has left."""
    types = set()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield types
        gc.collect()
        types.update(map(type, gc.garbage))
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
