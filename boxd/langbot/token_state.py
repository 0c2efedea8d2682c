"""All that the daemon holds for one of LangBot's control tokens."""

import asyncio

from boxd.langbot.actions import Actions
from boxd.langbot.session_table import SessionTable
from boxd.tasks import Tasks


class TokenState:
    """The sessions and the running actions of one control token, which outlive the token's sockets.

    Each token has a table of its own, so it cannot reach another's sessions, whatever ids it gives.
    """

    def __init__(self, sessions: SessionTable, actions: Actions) -> None:
        self.sessions = sessions
        self.actions = actions
        self.running_actions = Tasks()
        # Set when `close` begins. The token's control sockets then close too.
        self.closed = asyncio.Event()

    async def close(self) -> None:
        """Cancel the running actions, and delete the sessions."""
        self.closed.set()
        await self.running_actions.close()
        await self.sessions.close()
