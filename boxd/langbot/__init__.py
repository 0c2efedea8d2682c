"""Lets boxd serve as the "Box Runtime" of LangBot.

LangBot is a platform for chat bots. It runs its stdio MCP servers, and the shell commands of its agents, through a
separate service that it calls the Box Runtime. This package speaks that service's protocol, and turns each request into
an inline spec that passes the same policy and supervisor as any other. `docs/langbot.md` is the user's guide.

LangBot opens two kinds of WebSocket. On the control socket it sends actions, such as "create a session" or "run this
command". On a relay socket it speaks MCP with one server that it has started, which it calls a managed process.

An action passes through these files, in this order:

    routes.py           checks the token, and accepts both kinds of socket
    control_socket.py   reads requests and sends replies
    actions.py          has a method for each action; status.py and storage.py answer those that only report
    session_table.py    finds the session that the action names, among those of the token (token_state.py)
    sessions.py         is one of LangBot's sessions; workspace.py makes its directory on the host
    specs.py            translates what LangBot asks for into a spec

From there, a command goes to the session's shell (shells.py), which shows it some files (shell_files.py) and runs it to
its end (commands.py). A server becomes a managed process (processes.py), whose relay lets LangBot attach to it again
and again (reattachable_relay.py and reattach_router.py).

wire.py has the models of what LangBot sends, and failures.py words errors for it. wiring.py makes the parts.
"""

from boxd.langbot.routes import LangBot
from boxd.langbot.wiring import LangBotServices

__all__ = ["LangBot", "LangBotServices"]
