"""Makes the saved servers and agents match a list, and gives that list back. This is `boxd apply` and its export.

reading.py checks a list, differences.py compares it with what is saved, and applier.py saves it. exporting.py writes
each record without its keys.
"""

from boxd.registry.apply.applier import Applier, ApplyResult

__all__ = ["Applier", "ApplyResult"]
