"""Which of the logins in a server's log a command shows."""

import asyncio
import time

import pytest

from boxd.cli import observing, output
from boxd.client import Box
from boxd.diagnostics import Notice, NoticeCode


@pytest.mark.parametrize("agent", [None, "ann"])
@pytest.mark.parametrize("code", [NoticeCode.LOGIN_ADDRESS, NoticeCode.CALLBACK_REFUSED])
def test_only_what_is_new_and_for_the_commands_own_agent_is_shown(monkeypatch, capsys, agent, code):
    def entry(owner, at):
        return {"time": at, "notice": Notice(code, f"Of {owner} at {at}.").as_json()} | (
            {"agent": owner} if owner else {}
        )

    later = time.time() + 1000

    async def get(box, name):
        return {"box": {}}

    async def request(daemon, method, path):
        return {"box": {}, "logs": [entry(owner, at) for owner in (None, "ann", "bob") for at in (0, later)]}

    monkeypatch.setattr(Box, "get", get)
    monkeypatch.setattr(observing, "request", request)
    asyncio.run(observing.ServerObserver("mail", agent, output.Progress()).after_success())
    assert capsys.readouterr().err == f"warning: Of {agent} at {later}.\n"
