"""How long to wait before trying again what keeps failing."""

from dataclasses import dataclass

# More doublings than this would pass any longest wait, and in the end overflow a float.
_MAX_DOUBLINGS = 32


@dataclass(frozen=True)
class Backoff:
    """A wait that doubles with each failure in a row, up to a bound."""

    first_sec: float
    longest_sec: float
    # This many failures in a row are followed by no wait at all.
    free_failures: int = 0

    def wait_after(self, failures: int) -> float:
        """The seconds to wait after that many failures in a row."""
        if failures <= self.free_failures:
            return 0
        doublings = min(failures - self.free_failures - 1, _MAX_DOUBLINGS)
        return min(self.first_sec * 2.0**doublings, self.longest_sec)
