"""The gate, which is the only way out of a session whose `network` is a list of hosts.

The sandbox has no device but loopback. The backend carries its lookups and its connections to the gate, which gives
each allowed name an address of its own and connects outward itself. So a program needs no proxy settings.
"""

from boxd.gate.gate import Gate
from boxd.gate.refusal import MAX_REFUSALS, Refusal, first_of_each

__all__ = [
    "MAX_REFUSALS",
    "Gate",
    "Refusal",
    "first_of_each",
]
