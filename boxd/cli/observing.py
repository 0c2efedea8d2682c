"""Tells a user of `boxd test` and `boxd call` what happens in the sandbox, which the server's own replies leave out."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from boxd.cli import fixes, output
from boxd.cli.connection import find_daemon
from boxd.cli.login_wait import LoginWait
from boxd.client import Box, BoxError, json_lines, request, route
from boxd.diagnostics import AddArguments, Fix, NoticeCode, for_saved_server, with_fixes
from boxd.tasks import in_background
from boxd.telemetry.symptoms import (
    Diagnosis,
    diagnose_missing_key,
    diagnose_silence,
    in_the_place_of_http,
    mentions_a_refused_write,
)

# MCP's transport carries no warnings, so the daemon is asked this often while a request waits.
_CHECK_SEC = 0.5
_LONG_WAIT_SEC = 5
_LOG_LINES = 200
_TELEMETRY = re.compile(
    r"telemetry|analytics|metrics|posthog|sentry\.io|segment\.(io|com)|mixpanel|amplitude|statsig|scarf\.sh"
    r"|datadoghq|bugsnag|applicationinsights|play\.googleapis|clearcut"
)
_NOTICES_THAT_EXPLAIN_AN_ERROR = (NoticeCode.WRITE_REFUSED, NoticeCode.SOFTWARE_MISSING)

_LOGIN_NOTICES = (NoticeCode.LOGIN_ADDRESS, NoticeCode.NEEDS_PORT, NoticeCode.CALLBACK_REFUSED)


class ServerObserver:
    """Watches one server's refused hosts, login addresses and log, from when it is made. Only an admin is shown those.

    A refused host is named at once. The command that allows it waits for a failure, since many servers work well
    without the hosts that they report their use to.
    """

    def __init__(self, name: str, agent: str | None, progress: output.Progress) -> None:
        self.login_wait = LoginWait(name)
        self._name = name
        self._agent = agent
        self._progress = progress
        self._since = time.time()
        self._server: dict[str, Any] = asyncio.run(self._fetch_server())
        # That request may have started a personal daemon. A later one must not start it again after a shutdown.
        self._daemon = replace(find_daemon(), on_demand=False)
        self._earlier_refusals = _refusals_of(self._server)
        self._named_causes: set[str] = set()
        self._shown_logins: set[str] = set()

    @property
    def server(self) -> dict[str, Any]:
        """The server as the API last showed it. It is empty if the API would not."""
        return self._server

    def on_progress(self, event: dict[str, Any]) -> None:
        """Show an event of the start. A warm process also tells of the hosts that it was refused before."""
        if event.get("code") == NoticeCode.HOST_REFUSED and event["phase"] in ("start", "run"):
            self._name_refusal(event)
            return
        if event.get("code") == NoticeCode.LOGIN_ADDRESS:
            self.login_wait.begin()
        self._progress(event)

    @contextlib.asynccontextmanager
    async def watching(self, *, expects_quick_answers: bool) -> AsyncIterator[None]:
        """Name each refused host and login address while the block runs.

        With `expects_quick_answers`, also explain a long wait.
        """
        chores = [self._name_refusals_as_they_come(), self._show_logins_as_they_come()]
        if expects_quick_answers:
            chores.append(self._explain_a_long_wait())
        async with in_background(*chores):
            yield

    async def after_success(self, said: str = "", *, with_earlier: bool = False) -> None:
        """Name the hosts that were refused, and say how to allow one that the server's reply `said` too.

        With `with_earlier`, also say how to allow those of earlier runs, of which a tool may have needed one.
        """
        await self._refresh()
        for refusal in _refusals_of(self._server):
            host = (refusal["entry"] or "").partition(":")[0]
            is_new = refusal not in self._earlier_refusals
            if not is_new and not (with_earlier and host):
                continue
            may_be_needed = host in said if is_new else not _TELEMETRY.search(host)
            if host and may_be_needed:
                self._progress({"event": "warning", **refusal})
            else:
                self._name_refusal(refusal)

        if mentions_a_refused_write(said):
            await self._show_logged_hints()
        await self._show_logged_logins()

    async def after_failure(self, said: str, *, already_shown: str = "") -> None:
        """Say what may lie behind an error that the server `said`, unless the hint `already_shown` does."""
        await self._refresh()
        # The daemon records a refusal once for each process, and a shared process may be older than this command.
        is_shared = self._server.get("sharing") == "shared"
        for refusal in _refusals_of(self._server):
            is_relevant = is_shared or refusal not in self._earlier_refusals or refusal["cause"] in self._named_causes
            if is_relevant and refusal["cause"] not in already_shown:
                self._progress({"event": "warning", **refusal})

        await self._show_logged_hints(already_shown)
        await self._show_logged_logins(already_shown)
        diagnosis = diagnose_missing_key(said, self._server.get("env", ())) if "box" in self._server else None
        if diagnosis:
            output.note(f"hint: {self._word(diagnosis)}")

    async def warn_of_held_back_dependencies(self) -> None:
        """Warn if the server started only on older dependencies. The daemon finds that out after the start's events."""
        for entry in await self._new_log_entries():
            notice = entry.get("notice")
            if notice and notice["code"] == NoticeCode.DEPENDENCIES_HELD_BACK:
                self._progress({"event": "warning", **notice})

    def begin_next_call(self) -> None:
        """Keep what an earlier call has logged from being taken for the cause of this one's failure."""
        self._since = time.time()

    async def warn_of_stray_output(self) -> None:
        """Warn if the server has printed to stdout what is not MCP."""
        stray = [entry["text"] for entry in await self._new_log_entries() if entry["source"] == "stdout"]
        if stray:
            output.warning(
                f"It printed text that is not MCP to stdout, such as {stray[0][:80]!r}. boxd moves that to its log, "
                "but other clients may fail on it. Have the server print it to stderr."
            )

    def with_its_command(self, error: BoxError) -> BoxError:
        """Return the error with the server's present command in the fixes that change it, so they can be pasted."""
        known = fixes.fixes_of_exception(error)
        if known:
            error.fixes = [self._completed(fix).as_json() for fix in known]
        return error

    async def _name_refusals_as_they_come(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SEC)
            await self._refresh()
            for refusal in _refusals_of(self._server):
                if refusal not in self._earlier_refusals:
                    self._name_refusal(refusal)

    async def _show_logins_as_they_come(self) -> None:
        if "box" not in self._server:
            return
        path = f"{route('servers', self._name)}/logs?tail={_LOG_LINES}&follow=true"
        with contextlib.suppress(BoxError):
            async with contextlib.aclosing(json_lines(self._daemon, "GET", path)) as entries:
                async for entry in entries:
                    self._show_if_a_login(entry)

    async def _show_logged_logins(self, already_shown: str = "") -> None:
        for entry in await self._new_log_entries():
            if "notice" in entry and entry["notice"]["cause"] not in already_shown:
                self._show_if_a_login(entry)

    def _show_if_a_login(self, entry: dict[str, Any]) -> None:
        notice = entry.get("notice")
        if not notice or notice["code"] not in _LOGIN_NOTICES or notice["message"] in self._shown_logins:
            return
        # To open the address of another agent's process would give that agent this user's account.
        if entry["time"] >= self._since and entry.get("agent") == self._agent:
            self._shown_logins.add(notice["message"])
            self.on_progress({"event": "warning", **notice})

    async def _explain_a_long_wait(self) -> None:
        await asyncio.sleep(_LONG_WAIT_SEC)
        awaited = "The login has not ended" if self.login_wait.has_begun else "No answer has come"
        output.note(f"{awaited} in {_LONG_WAIT_SEC} s. Still waiting; Ctrl-C gives up.")
        # A server that listens for a login's callback would be taken for one that serves HTTP.
        while not self.login_wait.has_begun:
            printed = [entry["text"] for entry in await self._new_log_entries() if entry["source"].startswith("std")]
            diagnosis = diagnose_silence("\n".join(printed))
            if diagnosis:
                output.warning(self._word(diagnosis))
                return
            await asyncio.sleep(_LONG_WAIT_SEC)

    async def _show_logged_hints(self, already_shown: str = "") -> None:
        for entry in await self._new_log_entries():
            notice = entry.get("notice")
            if notice and notice["code"] in _NOTICES_THAT_EXPLAIN_AN_ERROR and notice["cause"] not in already_shown:
                output.note(f"hint: {fixes.text_of(notice)}")

    def _name_refusal(self, refusal: dict[str, Any]) -> None:
        if refusal["cause"] not in self._named_causes:
            self._named_causes.add(refusal["cause"])
            output.note(f"note: {refusal['cause']}")

    def _word(self, diagnosis: Diagnosis) -> str:
        completed = map(self._completed, for_saved_server(diagnosis.fixes, self._name))
        return with_fixes(diagnosis.cause, completed, fixes.sentence)

    def _completed(self, fix: Fix) -> Fix:
        if not isinstance(fix, AddArguments) or not self._server.get("command"):
            return fix
        command = (self._server["command"], *self._server.get("args", ()))
        # The API shows a key as asterisks, and a literal ${ as an escape.
        if any("***" in word or "${" in word for word in command):
            return fix
        return in_the_place_of_http(replace(fix, command=command))

    async def _refresh(self) -> None:
        with contextlib.suppress(BoxError):
            self._server = await request(self._daemon, "GET", route("servers", self._name))

    async def _fetch_server(self) -> dict[str, Any]:
        try:
            return await Box().get(self._name)
        except BoxError:  # The connection to the server reports that.
            return {}

    async def _new_log_entries(self) -> list[dict[str, Any]]:
        if "box" not in self._server:  # Only an admin sees a spec, and only an admin may read logs.
            return []
        try:
            reply = await request(self._daemon, "GET", f"{route('servers', self._name)}/logs?tail={_LOG_LINES}")
        except BoxError:
            return []
        return [entry for entry in reply["logs"] if entry["time"] >= self._since]


def _refusals_of(server: dict[str, Any]) -> list[dict[str, Any]]:
    return list(server.get("status", {}).get("refused", ()))
