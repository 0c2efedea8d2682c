"""Decides when to ask for another page of a server's list, and when to stop."""

import hashlib

# No list is read further than this, since a server could give new cursors for ever.
MAX_PAGES = 1000


class Paging:
    """The position in one of a server's lists. A cursor is opaque, so even an empty one leads to another page."""

    def __init__(self) -> None:
        # The cursor of the page to ask for next. It is None for the first page.
        self.cursor: str | None = None
        self.pages_read = 0
        # A cursor may be as long as a message, so only a digest of each is kept.
        self._followed_digests: set[bytes] = set()

    @property
    def may_be_past_the_end(self) -> bool:
        """Whether an error for the next page may only mean that the list has ended.

        Some servers put an empty cursor on their last page, and answer a request for it with an error.
        """
        return self.cursor is not None and not self.cursor

    def advance(self, next_cursor: str | None, *, had_news: bool) -> bool:
        """Take in the page that was just read, and tell whether there is another.

        A cursor that comes again ends the list only on a page with nothing new, because a server that keeps the
        position itself may give the same one every time.
        """
        self.pages_read += 1
        if next_cursor is None:
            return False

        digest = hashlib.sha256(ascii(next_cursor).encode()).digest()
        if digest in self._followed_digests and not had_news:
            return False
        self._followed_digests.add(digest)
        self.cursor = next_cursor
        return True
