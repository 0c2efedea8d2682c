"""The gate: the only way out of a session whose `network` is a list.

The sandbox has nothing but loopback. The daemon holds a DNS socket and TCP listeners inside it, gives each allowed
name an address of its own, and connects outward itself. So a program needs no proxy settings.
"""

from boxd.gate.gate import Gate
from boxd.gate.refusal import MAX_REFUSALS, Refusal, first_of_each

__all__ = [
    "MAX_REFUSALS",
    "Gate",
    "Refusal",
    "first_of_each",
]
