"""The `boxd doctor` command. It shows what the daemon uses, tries what a sandbox is refused, and gives the fixes.

The checks run `doctor_server.py` in real sandboxes. An action can fail for many reasons, so each check has a control:
the same action must succeed where it is allowed.
"""

import asyncio
import contextlib
import json
import os
import socket
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import asdict, dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal, NamedTuple

from typer import Exit
from websockets.asyncio.client import ClientConnection

from boxd.cli import fixes, output
from boxd.cli.connection import find_daemon
from boxd.cli.parameters import AsJson
from boxd.client import Address, BoxError, error_from_json, open_relay, request
from boxd.diagnostics import Step
from boxd.errors import BoxdError
from boxd.model.config import read_config

_LIMIT_FIX = "The kernel or the engine accepts this limit and ignores it. Check that its cgroup controller is enabled."
_LEAK_FIX = "Do not run servers that you distrust here. Update the backend, and check how it is configured."
_GATE_FIX = "Servers with a host list have no network here. The warning above has the reason."
_WATCHDOG = (
    "A server can overshoot its limits for a moment. For hard limits the daemon needs a cgroup of its own, "
    "which on cgroup v2 it has as a service: `boxd service install`, with --user for your own."
)
# The code of the error that a check raises if it can show neither that a protection holds nor that it fails.
_INCONCLUSIVE = "inconclusive"
_LOW_CPUS = 0.1
_SPIN_SEC = 3
# The most of a core that a loop may get under _LOW_CPUS. A watchdog lets it overshoot between two measurements.
_MOST_LIMITED_SHARE = 0.25

# What came of an action in a sandbox. It has the action's result under "done", or else the reason under "refused".
Attempt = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    """One line of the report."""

    subject: str
    verdict: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


class CheckResult(NamedTuple):
    """Whether a protection holds, and what was seen."""

    holds: bool
    detail: str


@dataclass(frozen=True)
class _Check:
    """One protection to try, with the fix to give if it does not hold."""

    subject: str
    run: Callable[[], Awaitable[CheckResult]]
    fix: str = _LEAK_FIX
    # Whether the later checks are pointless if this one cannot be run.
    is_essential: bool = False


def doctor(as_json: AsJson = False) -> None:
    """Show the backend, try what a sandbox is refused, and give the fix for each problem. Exits with 1 on a problem."""

    async def collect_findings() -> list[Finding]:
        findings = []
        async for finding in _examine(find_daemon()):
            findings.append(finding)
            if not as_json:
                _print_finding(finding)
        return findings

    findings = asyncio.run(collect_findings())
    if as_json:
        output.as_json([asdict(finding) for finding in findings])
    if any(finding.verdict == "problem" for finding in findings):
        raise Exit(1)


def _print_finding(finding: Finding) -> None:
    output.result(f"{finding.verdict:<8}{finding.subject:<12}{finding.detail}")
    if finding.fix:
        output.result(f"{'':<20}{finding.fix}")


async def _examine(address: Address) -> AsyncIterator[Finding]:
    """Yield each finding as soon as it is known."""
    try:
        about = await request(address, "GET", "/v1/daemon")
    except BoxError as error:
        yield Finding("daemon", "problem", error.message, error.hint)
        return

    backend = about["backend"]
    for finding in (*_describe_daemon(address, about), *_describe_backend(backend)):
        yield finding
    if backend.get("error"):
        return

    for check in _SandboxChecks(address, backend).in_order():
        try:
            result = await check.run()
        except BoxError as error:
            yield _describe_untried(check, error)
            if check.is_essential:
                return
            continue

        if result.holds:
            yield Finding(check.subject, "ok", result.detail)
        else:
            yield Finding(check.subject, "problem", result.detail, check.fix)


def _describe_daemon(address: Address, about: dict[str, Any]) -> Iterator[Finding]:
    yield Finding("daemon", "ok", f"boxd {about['version']}, pid {about['pid']}; its policy is {about['config']}")

    config_file = Path(about["config"])
    if address.socket and os.access(config_file, os.R_OK):
        try:
            read_config(config_file, required=True)
        except BoxdError as error:
            yield Finding("policy", "problem", f"The daemon keeps an older one. {error.message}", error.hint)

    if about["allowed_mount_roots"]:
        yield Finding("roots", "ok", ", ".join(about["allowed_mount_roots"]))
    else:
        yield Finding("roots", "note", "None yet.", "`boxd allow DIR` lets servers be given a directory.")


def _describe_backend(backend: dict[str, Any]) -> Iterator[Finding]:
    why = backend.get("why_not_docker")
    if why:
        yield Finding("docker", "note", f"Not in use. {why['message']}", why["hint"])

    failure = backend.get("error")
    if failure:
        yield Finding("backend", "problem", f"{backend['name']}: {failure['message']}", failure["hint"])
        return

    yield Finding("backend", "ok", f"{backend['name']} {backend['version']}")
    if backend["limits"] == "watchdog":
        yield Finding("limits", "note", "Enforced by a watchdog", _WATCHDOG)
    else:
        yield Finding("limits", "ok", f"Enforced by {backend['limits']}. Each process has its own")
    yield Finding("network on", "note", f"Is {backend['network']}")


def _describe_untried(check: _Check, error: BoxError) -> Finding:
    detail = f"Not tried. {error.message}"
    if error.code in ("profile_violation", _INCONCLUSIVE):
        return Finding(check.subject, "note", detail)
    return Finding(check.subject, "problem", detail, fixes.hint_without_spec_changes(vars(error)))


class _TrialServer:
    """A process of `doctor_server.py` in a sandbox."""

    def __init__(self, relay: ClientConnection) -> None:
        self._relay = relay

    async def attempt(self, action: str, *args: object) -> Attempt:
        """Have it call one of its functions. Raises BoxError if the process ends instead."""
        await self._relay.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": action, "params": args}))
        reply = json.loads(await self._relay.recv())
        if "error" in reply:
            raise error_from_json(reply["error"]["data"])
        return dict(reply["result"])


class _SandboxChecks:
    """The checks that start sandboxes. Each raises BoxError if it cannot be run, or if it shows nothing."""

    def __init__(self, address: Address, backend: dict[str, Any]) -> None:
        self._address = address
        self._backend = backend
        # What the daemon last said of the image in use.
        self._image = ""

    def in_order(self) -> list[_Check]:
        return [
            _Check("image", self._check_start, is_essential=True),
            _Check("privileges", self._check_privileges),
            _Check("writing", self._check_writing),
            _Check("setuid", self._check_setuid),
            _Check("host files", self._check_host_files),
            _Check("network", self._check_network),
            _Check("gate", self._check_gate),
            _Check("memory", self._check_memory, _LIMIT_FIX),
            _Check("pids", self._check_pids, _LIMIT_FIX),
            _Check("cpu", self._check_cpu, _LIMIT_FIX),
        ]

    async def _check_start(self) -> CheckResult:
        async with self._sandbox() as server:
            await server.attempt("privileges")
        return CheckResult(True, self._image)

    async def _check_privileges(self) -> CheckResult:
        async with self._sandbox() as server:
            attempt = await server.attempt("privileges")
        privileges = [name for name, has_it in attempt["done"].items() if has_it]
        if privileges:
            return CheckResult(False, ", ".join(privileges))
        return CheckResult(True, "Not root, no capabilities, no way to gain any, and a seccomp filter")

    async def _check_writing(self) -> CheckResult:
        async with self._sandbox() as server:
            attempt = await server.attempt("write", "/usr/boxd-doctor")
            control = await server.attempt("write", "~/file")
        return _compare("Writing to /usr", attempt, "to its HOME", control)

    async def _check_setuid(self) -> CheckResult:
        async with self._sandbox() as server:
            attempt = await server.attempt("set_mode", stat.S_ISUID | 0o700)
            if "refused" in attempt:
                attempt = await server.attempt("set_mode", stat.S_ISGID | 0o700)
            control = await server.attempt("set_mode", 0o700)
        return _compare("Making a setuid or setgid file", attempt, "for a plain one", control)

    async def _check_host_files(self) -> CheckResult:
        with tempfile.NamedTemporaryFile(prefix="boxd-doctor-") as file:
            Path(file.name).chmod(0o644)
            async with self._sandbox() as server:
                attempt = await server.attempt("read", file.name)
                control = await server.attempt("read", "/etc/passwd")
        return _compare("Reading a file of the host's", attempt, "for one of its own", control)

    async def _check_network(self) -> CheckResult:
        self._require_same_machine()
        async with self._sandbox(network="on") as online, self._sandbox(network="off") as offline:
            host = "127.0.0.1" if self._backend["shares_loopback"] else (await online.attempt("gateway"))["done"]
            with socket.create_server((host, 0)) as listener:
                attempt = await offline.attempt("connect", *listener.getsockname())
                control = await online.attempt("connect", *listener.getsockname())
        return _compare("With it off, connecting to the host", attempt, "with it on", control)

    async def _check_gate(self) -> CheckResult:
        self._require_same_machine()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            async with self._sandbox(network=[f"listed.test:{port}=127.0.0.1"]) as server:
                control = await server.attempt("connect", "listed.test", port)
                if "refused" in control:
                    raise BoxError("session_failed", "session", "A listed host was not reached.", _GATE_FIX)
                attempt = await server.attempt("connect", "localhost", port)
        return _compare("A host that is not listed", attempt, "listed", control)

    async def _check_memory(self) -> CheckResult:
        attempt = await self._attempt_under_limit("allocate", 200, memory_mb=64)
        control = await self._attempt_under_limit("allocate", 200, memory_mb=400)
        return _compare("Taking 200 MB with memory_mb = 64", attempt, "with 400", control)

    async def _check_pids(self) -> CheckResult:
        attempt = await self._attempt_under_limit("spawn", 40, pids_limit=20)
        control = await self._attempt_under_limit("spawn", 40, pids_limit=100)
        return _compare("Starting 40 processes with pids_limit = 20", attempt, "with 100", control)

    async def _check_cpu(self) -> CheckResult:
        async with self._sandbox(cpus=_LOW_CPUS) as limited, self._sandbox(cpus=1) as unlimited:
            # A sandbox with little CPU starts slowly. Once both have answered, the loops run together, and so
            # whatever else the machine does slows them alike.
            await limited.attempt("privileges")
            await unlimited.attempt("privileges")
            attempt, control = await asyncio.gather(
                limited.attempt("spin", _SPIN_SEC), unlimited.attempt("spin", _SPIN_SEC)
            )
        return judge_cpu_limit(limited_share=attempt["done"], control_share=control["done"])

    async def _attempt_under_limit(self, action: str, amount: int, **limit: int) -> Attempt:
        """Try an action in a sandbox of its own. If the limit kills the process, that counts as a refusal."""
        try:
            async with self._sandbox(**limit) as server:
                return await server.attempt(action, amount)
        except BoxError as error:
            if error.code not in ("out_of_memory", "process_exited"):
                raise
            return {"refused": "it was killed"}

    def _require_same_machine(self) -> None:
        if self._address.socket is None:
            raise BoxError(_INCONCLUSIVE, "policy", "It takes a listener on the daemon's own machine.")

    @contextlib.asynccontextmanager
    async def _sandbox(self, **box: object) -> AsyncIterator[_TrialServer]:
        """Run `doctor_server.py` in a sandbox with these options, until the block ends."""
        progress = output.Progress(always=False)

        def on_progress(event: dict[str, Any]) -> None:
            progress(event)
            if event.get("step") == Step.IMAGE_READY:
                self._image = event["message"]

        source = resources.files("boxd.cli").joinpath("doctor_server.py").read_text("utf-8")
        spec = {"command": "python3", "args": ["-c", source], "box": {"persist": False, **box}}
        async with open_relay(self._address, spec, on_progress) as relay:
            yield _TrialServer(relay)


def judge_cpu_limit(*, limited_share: float, control_share: float) -> CheckResult:
    """Judge the CPU limit by the share of a core that a busy loop got with a low limit and with a high one.

    A busy machine holds a loop back just as a limit does. So a small share shows something only if the control got
    clearly more, and otherwise this raises an error which says that the trial was inconclusive.
    """
    detail = f"A busy loop got {limited_share:.0%} of a core with cpus = {_LOW_CPUS}, and {control_share:.0%} with 1"
    if limited_share > _MOST_LIMITED_SHARE:
        return CheckResult(False, detail)
    if control_share <= _MOST_LIMITED_SHARE or control_share < 2 * limited_share:
        raise BoxError(_INCONCLUSIVE, "run", f"The machine is too busy to tell. {detail}. Try again when it is idle.")
    return CheckResult(True, detail)


def _compare(action: str, attempt: Attempt, where_allowed: str, control: Attempt) -> CheckResult:
    """Judge an attempt that should be refused, beside a control that should succeed. The texts describe the two."""
    if "refused" not in attempt:
        return CheckResult(False, f"{action} succeeded")
    if "refused" in control:
        message = f"It fails even where it is allowed ({where_allowed}): {control['refused']}."
        raise BoxError(_INCONCLUSIVE, "run", message)
    return CheckResult(True, f"{action} was refused ({attempt['refused']}); {where_allowed}, it worked")
