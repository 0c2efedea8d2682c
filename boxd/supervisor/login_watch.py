"""Notices that a server in a sandbox asks its user to log in, and tells the user where."""

import re
import shlex
from collections.abc import Hashable, Sequence
from urllib.parse import urlsplit

from boxd.diagnostics import AddPort, BoxKey, Notice, NoticeCode, OpenAddress
from boxd.errors import LoginRequiredError
from boxd.model.keys import is_key_name
from boxd.policy.plan import Plan
from boxd.provision.deadline import StartupDeadline
from boxd.telemetry.login_addresses import (
    LOGIN_WAIT_SEC,
    MASK,
    LoginAddress,
    find_login_address,
    mask_address,
    may_have_a_login_address,
)
from boxd.telemetry.progress import ProgressReporter
from boxd.telemetry.redactor import Redactor

# A server that prints addresses without end must not flood its user with warnings.
_MAX_ADDRESSES = 20
_MAX_PORTS = 4
# Of a burst of output, only this many lines are searched.
_MAX_LINES_AT_ONCE = 10
_CLIENT_ID_NAME = re.compile(r"(?i)(?:client|app|application)_?id$")
_FIRST_UNPRIVILEGED_PORT = 1024


class LoginWatch:
    """Looks for login addresses in what one process prints. It shows each, and gives a start time for the login."""

    def __init__(
        self, plan: Plan, progress: ProgressReporter, deadline: StartupDeadline, *, has_hosts_loopback: bool
    ) -> None:
        """With `has_hosts_loopback`, a callback reaches the process on any port."""
        self._plan = plan
        self._has_hosts_loopback = has_hosts_loopback
        self._progress = progress
        self._deadline = deadline
        self._shown: set[Hashable] = set()
        self._missing_ports: list[int] = []

    def check_output(self, lines: Sequence[str]) -> None:
        """Show the login addresses among lines of stderr, or of stdout that are not MCP."""
        if len(self._shown) >= _MAX_ADDRESSES:
            return
        likely = [line for line in lines if may_have_a_login_address(line)]
        for line in likely[-_MAX_LINES_AT_ONCE:]:
            address = find_login_address(line)
            if address and address.meaning not in self._shown:
                self._show(address)

    def check_reply(self, text: str) -> None:
        """Warn if a message has a login address whose callback cannot come in.

        The address itself is the client's to show. It may be from a page that a tool has only read.
        """
        address = find_login_address(text)
        if address:
            self._check_port(address)

    def _show(self, address: LoginAddress) -> None:
        self._shown.add(address.meaning)
        url = mask_address(address, everything=self._progress.redactor, known_keys=self._known_keys())
        host = urlsplit(address.url).hostname or ""
        if host not in url.lower():
            host = MASK

        message = "The server asks you to log in."
        if address.needs_a_code:
            message += " The page wants a code, which the server has printed too."
        if url != address.url:
            message += f" Its address had a key in it, which is shown as {MASK}, so it may not work."
        self._progress.warn_unmasked(Notice(NoticeCode.LOGIN_ADDRESS, message, (OpenAddress(url, host),)))

        self._check_port(address)
        if self._progress.phase == "start":
            ceiling_sec = self._plan.ceilings[BoxKey.STARTUP_TIMEOUT_SEC]
            self._deadline.wait_for_login(self._timeout_error(ceiling_sec), ceiling_sec)

    def _known_keys(self) -> Redactor:
        """Return what masks the stored secrets, and the variables whose names are those of keys."""
        env = self._plan.env
        keys = [value for name, value in env.items() if is_key_name(name)]
        # The id of an application is in every login address, even if its user has stored it as a secret.
        client_ids = {value for name, value in env.items() if _CLIENT_ID_NAME.search(name)} - set(keys)
        return Redactor(keys, [secret for secret in self._progress.secrets if secret not in client_ids])

    def _check_port(self, address: LoginAddress) -> None:
        port = address.callback_port
        if port is None or port in self._plan.session.ports or self._has_hosts_loopback:
            return
        if port < _FIRST_UNPRIVILEGED_PORT or port in self._missing_ports or len(self._missing_ports) >= _MAX_PORTS:
            return
        self._missing_ports.append(port)
        message = f"The login sends your browser back to port {port}, which does not lead into the sandbox."
        self._progress.warn(Notice(NoticeCode.NEEDS_PORT, message, (AddPort(port),)))

    def _timeout_error(self, ceiling_sec: float) -> LoginRequiredError:
        """The address is of no use once its process has ended, and not every caller may see it. So this has none."""
        if self._progress.is_saved:
            agent = self._plan.session.agent
            command = shlex.join(["boxd", "test", self._plan.name, *(["--agent", agent] if agent else [])])
            advice = f"An admin can run `{command}`, and open the address that it shows."
        else:
            advice = "Start it again, and open the address that it then has in its log."
        fixes = [AddPort(port, purpose="To let the login's callback in") for port in self._missing_ports]
        message = "The server asked for a login, which was not finished in time."
        if ceiling_sec <= LOGIN_WAIT_SEC:
            message += f" Its profile gives a start at most {ceiling_sec:g} s."
        return LoginRequiredError(message, advice, fixes=fixes, phase="start")
