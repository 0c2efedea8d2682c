"""`boxd doctor`: what the daemon uses, what a sandbox is really refused, and the fix for each problem."""

import asyncio
import contextlib
import json
import os
import socket
import stat
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from typer import Exit

from boxd.cli import fixes, output
from boxd.cli.parameters import AsJson
from boxd.client import BoxError
from boxd.client._address import Address
from boxd.client._errors import from_json
from boxd.client._http import request
from boxd.client._transport import open_relay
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
_INCONCLUSIVE = "inconclusive"
_LOW_CPUS = 0.1
_SPIN_SEC = 3
# The most of a core that a loop may get under _LOW_CPUS. A watchdog lets it overshoot between two measurements.
_MOST_LIMITED_SHARE = 0.25

Trial = Callable[..., Awaitable[dict[str, Any]]]


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def doctor(as_json: AsJson = False) -> None:
    """Show the backend, try what a sandbox is refused, and give the fix for each problem. Exits with 1 on a problem."""

    async def examine() -> list[Finding]:
        findings = []
        async for finding in _Examination().findings():
            findings.append(finding)
            if not as_json:
                output.result(f"{finding.verdict:<8}{finding.subject:<12}{finding.detail}")
                if finding.fix:
                    output.result(f"{'':<20}{finding.fix}")
        return findings

    findings = asyncio.run(examine())
    if as_json:
        output.as_json(list(map(asdict, findings)))
    if any(finding.verdict == "problem" for finding in findings):
        raise Exit(1)


class _Examination:
    def __init__(self) -> None:
        self._address = Address.find(None, None)
        self._backend: dict[str, Any] = {}
        self._image = ""

    async def findings(self) -> AsyncIterator[Finding]:
        try:
            about = await request(self._address, "GET", "/v1/daemon")
        except BoxError as error:
            yield Finding("daemon", "problem", error.message, error.hint)
            return
        backend = self._backend = about["backend"]
        yield Finding("daemon", "ok", f"boxd {about['version']}, pid {about['pid']}; its policy is {about['config']}")
        if self._address.socket and os.access(file := Path(about["config"]), os.R_OK):
            try:
                read_config(file, required=True)
            except BoxdError as error:
                yield Finding("policy", "problem", f"The daemon keeps an older one. {error.message}", error.hint)
        roots = about["allowed_mount_roots"]
        yield Finding(
            "roots",
            "ok" if roots else "note",
            ", ".join(roots) or "None yet.",
            "" if roots else "`boxd allow DIR` lets servers be given a directory.",
        )
        if why := backend.get("why_not_docker"):
            yield Finding("docker", "note", f"Not in use. {why['message']}", why["hint"])
        if failure := backend.get("error"):
            yield Finding("backend", "problem", f"{backend['name']}: {failure['message']}", failure["hint"])
            return
        yield Finding("backend", "ok", f"{backend['name']} {backend['version']}")
        is_soft = backend["limits"] == "watchdog"
        yield Finding(
            "limits",
            "note" if is_soft else "ok",
            f"Enforced by {'a watchdog' if is_soft else backend['limits']}",
            _WATCHDOG * is_soft,
        )
        yield Finding("network on", "note", f"Is {backend['network']}")

        for check in (
            self._start,
            self._privileges,
            self._writing,
            self._setuid,
            self._host_files,
            self._network,
            self._gate,
            self._memory,
            self._pids,
            self._cpu,
        ):
            subject = "image" if check == self._start else check.__name__.strip("_").replace("_", " ")
            try:
                holds, detail = await check()
            except BoxError as error:
                is_harmless = error.code in ("profile_violation", _INCONCLUSIVE)
                yield Finding(
                    subject,
                    "note" if is_harmless else "problem",
                    f"Not tried. {error.message}",
                    "" if is_harmless else fixes.hint_without_spec_changes(vars(error)),
                )
                if check == self._start:
                    return
            else:
                fix = _LIMIT_FIX if subject in ("memory", "pids", "cpu") else _LEAK_FIX
                yield Finding(subject, "ok" if holds else "problem", detail, "" if holds else fix)

    async def _start(self) -> tuple[bool, str]:
        async with self._sandbox() as trial:
            await trial("privileges")
        return True, self._image

    async def _privileges(self) -> tuple[bool, str]:
        async with self._sandbox() as trial:
            found = [name for name, has in (await trial("privileges"))["done"].items() if has]
        return not found, ", ".join(found) or "Not root, no capabilities, no way to gain any, and a seccomp filter"

    async def _writing(self) -> tuple[bool, str]:
        async with self._sandbox() as trial:
            return _compared(
                "Writing to /usr",
                await trial("write", "/usr/boxd-doctor"),
                "to its HOME",
                await trial("write", "~/file"),
            )

    async def _setuid(self) -> tuple[bool, str]:
        async with self._sandbox() as trial:
            attempt = await trial("set_mode", stat.S_ISUID | 0o700)
            if "refused" in attempt:
                attempt = await trial("set_mode", stat.S_ISGID | 0o700)
            control = await trial("set_mode", 0o700)
        return _compared("Making a setuid or setgid file", attempt, "for a plain one", control)

    async def _host_files(self) -> tuple[bool, str]:
        with tempfile.NamedTemporaryFile(prefix="boxd-doctor-") as file:
            Path(file.name).chmod(0o644)
            async with self._sandbox() as trial:
                return _compared(
                    "Reading a file of the host's",
                    await trial("read", file.name),
                    "for one of its own",
                    await trial("read", "/etc/passwd"),
                )

    async def _network(self) -> tuple[bool, str]:
        if self._address.socket is None:
            raise BoxError(_INCONCLUSIVE, "policy", "It takes a listener on the daemon's own machine.")
        async with self._sandbox(network="on") as online, self._sandbox(network="off") as offline:
            host = (await online("gateway"))["done"] if self._backend["name"] == "docker" else "127.0.0.1"
            with socket.create_server((host, 0)) as listener:
                where = listener.getsockname()
                return _compared(
                    "With it off, connecting to the host",
                    await offline("connect", *where),
                    "with it on",
                    await online("connect", *where),
                )

    async def _gate(self) -> tuple[bool, str]:
        if self._address.socket is None:
            raise BoxError(_INCONCLUSIVE, "policy", "It takes a listener on the daemon's own machine.")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            async with self._sandbox(network=[f"listed.test:{port}=127.0.0.1"]) as trial:
                if "refused" in (listed := await trial("connect", "listed.test", port)):
                    raise BoxError("session_failed", "session", "A listed host was not reached.", _GATE_FIX)
                return _compared(
                    "A host that is not listed", await trial("connect", "localhost", port), "listed", listed
                )

    async def _memory(self) -> tuple[bool, str]:
        return await self._past_a_limit("Taking 200 MB", ("allocate", 200), "memory_mb", 64, 400)

    async def _pids(self) -> tuple[bool, str]:
        return await self._past_a_limit("Starting 40 processes", ("spawn", 40), "pids_limit", 20, 100)

    async def _cpu(self) -> tuple[bool, str]:
        async with self._sandbox(cpus=_LOW_CPUS) as limited, self._sandbox(cpus=1) as control:
            # A sandbox with little CPU starts slowly. Once both have answered, the loops run together, and so
            # whatever else the machine does slows them alike.
            await limited("privileges")
            await control("privileges")
            loops = await asyncio.gather(limited("spin", _SPIN_SEC), control("spin", _SPIN_SEC))
        return judge_cpu_limit(limited_share=loops[0]["done"], control_share=loops[1]["done"])

    async def _past_a_limit(self, what: str, call: tuple[str, int], key: str, low: int, high: int) -> tuple[bool, str]:
        async def under(limit: int) -> dict[str, Any]:
            try:
                async with self._sandbox(**{key: limit}) as trial:
                    return await trial(*call)
            except BoxError as error:
                if error.code not in ("out_of_memory", "process_exited"):
                    raise
                return {"refused": "it was killed"}

        return _compared(f"{what} with {key} = {low}", await under(low), f"with {high}", await under(high))

    @contextlib.asynccontextmanager
    async def _sandbox(self, **box: object) -> AsyncIterator[Trial]:
        progress = output.Progress(always=False)

        def on_progress(event: dict[str, Any]) -> None:
            progress(event)
            if event.get("step") == Step.IMAGE_READY:
                self._image = event["message"]

        source = Path(__file__).with_name("trial.py").read_text("utf-8")
        spec = {"command": "python3", "args": ["-c", source], "box": {"persist": False, **box}}
        async with open_relay(self._address, spec, on_progress) as relay:

            async def trial(action: str, *args: object) -> dict[str, Any]:
                await relay.send(json.dumps({"jsonrpc": "2.0", "id": 1, "method": action, "params": args}))
                reply = json.loads(await relay.recv())
                if "error" in reply:
                    raise from_json(reply["error"]["data"])
                return dict(reply["result"])

            yield trial


def judge_cpu_limit(*, limited_share: float, control_share: float) -> tuple[bool, str]:
    """Whether the limit holds, from the share of a core that a busy loop got with a low limit and with a high one.

    A busy machine holds a loop back just as a limit does. So a small share shows something only if the control got
    clearly more, and otherwise this raises an error which says that the trial was inconclusive.
    """
    detail = f"A busy loop got {limited_share:.0%} of a core with cpus = {_LOW_CPUS}, and {control_share:.0%} with 1"
    if limited_share > _MOST_LIMITED_SHARE:
        return False, detail
    if control_share <= _MOST_LIMITED_SHARE or control_share < 2 * limited_share:
        raise BoxError(_INCONCLUSIVE, "run", f"The machine is too busy to tell. {detail}. Try again when it is idle.")
    return True, detail


def _compared(what: str, attempt: dict[str, Any], control: str, allowed: dict[str, Any]) -> tuple[bool, str]:
    """A refusal shows something only beside the same action succeeding where it is allowed."""
    if "refused" not in attempt:
        return False, f"{what} succeeded"
    if "refused" in allowed:
        raise BoxError(_INCONCLUSIVE, "run", f"It fails even where it is allowed ({control}): {allowed['refused']}.")
    return True, f"{what} was refused ({attempt['refused']}); {control}, it worked"
