"""The client of a boxd daemon. It is also published alone, as `boxd_client`, so its imports are relative."""

from ._box import Box
from ._errors import BoxError
from ._transport import box_client

__all__ = ["Box", "BoxError", "box_client"]
