"""Takes the user through one login, and says what came of it."""

import asyncio
import contextlib
import os
import selectors
import shlex
import signal
import subprocess
import sys
from typing import Any
from urllib.parse import urlsplit

from boxd.cli import fixes, output
from boxd.cli.logins.callbacks import CallbackReceiver, open_listener
from boxd.client import Box, BoxError
from boxd.diagnostics import GiveKey
from boxd.errors import LoginFailedError, RemoteFailedError
from boxd.tasks import is_done_within

# Each authorization server gets a path of its own, so that one cannot pass for another (RFC 9700, section 4.4.2.2).
_ANY_PORT_URI = "http://127.0.0.1:0/callback/{issuer_hash}"


def log_in(
    name: str,
    agent: str | None = None,
    *,
    opens_browser: bool = True,
    port: int | None = None,
    timeout_sec: float | None = None,
) -> None:
    """Log in to a remote server, and return once that is done. Raises BoxError or BoxdError if it fails.

    Call it outside any event loop. It writes to stdout only without `opens_browser`, and then only the address.
    """
    # A job in the background would be stopped for reading its terminal. This way the read just fails.
    earlier_handler = signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    try:
        # Unlike epoll, poll can watch a stdin that is a file or /dev/null.
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.PollSelector())) as runner:
            runner.run(_log_in(name, agent, opens_browser, port, timeout_sec))
    except KeyboardInterrupt:
        output.note("The login was cancelled.")
        raise
    finally:
        signal.signal(signal.SIGTTIN, earlier_handler)


def report_tools(name: str, agent: str | None) -> None:
    """Say how many tools can be used now, and name those that are held. A failure is only a warning."""
    try:
        found = asyncio.run(Box().discover(name, agent=agent))
    except BoxError as error:
        output.warning(f"Its tools could not be listed. {error.message} {fixes.hint_for_exception(error)}")
        return

    held = found["held"]
    count = len({tool["name"] for tool in found["tools"]} - set(held))
    output.note(f"It has {count} {'tool' if count == 1 else 'tools'}{' that can be used now' if held else ''}.")
    if held:
        command = f"boxd trust {shlex.quote(name)}"
        output.warning(f"These are new or changed, and held until you accept them with `{command}`: {', '.join(held)}")


def describe_login(name: str, agent: str | None) -> str:
    return f"{name} as the agent {agent}" if agent else name


def is_no_mcp_server(error: BoxError) -> bool:
    """Tell whether a remote server has failed for another reason than that it wants a login or a key."""
    return error.code == RemoteFailedError.code and all(fix["kind"] != GiveKey.kind for fix in error.fixes)


async def _log_in(
    name: str, agent: str | None, opens_browser: bool, port: int | None, timeout_sec: float | None
) -> None:
    box = Box()
    status = await box.login_status(name, agent=agent)
    listener, redirect_uri = open_listener(status["redirect_uri"] or _ANY_PORT_URI, port)
    with listener or contextlib.nullcontext():
        login = await _start(box, status, redirect_uri)
        receiver = CallbackReceiver(box, login["id"], login["state"], login["redirect_uri"])
        try:
            async with receiver.serving(listener):
                _send_user_to(login, opens_browser)
                if not await _wait(box, login, receiver, timeout_sec):
                    advice = f"To try again, run `{_command_for(login, opens_browser, port)}`."
                    raise LoginFailedError(f"The login was not finished within {timeout_sec:g} s.", advice)
        except BaseException:
            # Otherwise its address would go on working, and it would keep a personal daemon from exiting.
            with contextlib.suppress(BoxError):
                await box.cancel_login(login["id"])
            raise
    output.note(f"Logged in to {describe_login(login['server'], login['agent'])}.")


async def _start(box: Box, status: dict[str, Any], redirect_uri: str) -> dict[str, Any]:
    """Start the login. If a server that has never asked for one has none to offer, say how it does without."""
    name = status["server"]
    try:
        return await box.start_login(name, agent=status["agent"], redirect_uri=redirect_uri)
    except BoxError as error:
        if error.code == RemoteFailedError.code and status["state"] == "none":
            try:
                await box.discover(name, agent=status["agent"])
            except BoxError as failure:
                if is_no_mcp_server(failure):
                    raise failure from None
            else:
                advice = f"It answers without a login, so it may need none. Try `boxd test {shlex.quote(name)}`."
                raise LoginFailedError(error.message, advice) from None
        raise


async def _wait(box: Box, login: dict[str, Any], receiver: CallbackReceiver, timeout_sec: float | None) -> bool:
    """Tell whether the login was finished in time. Raises if it has failed."""
    try:
        is_done = await is_done_within(timeout_sec, box.wait_for_login(login["id"]))
    except BoxError:
        await receiver.until_answered()
        raise
    if is_done:
        await receiver.until_answered()
    return is_done


def _command_for(login: dict[str, Any], opens_browser: bool, port: int | None) -> str:
    words = ["boxd", "login", login["server"]]
    if login["agent"]:
        words += ["--agent", login["agent"]]
    if port is not None:
        words += ["--port", str(port)]
    if not opens_browser:
        words.append("--no-browser")
    return shlex.join(words)


def _send_user_to(login: dict[str, Any], opens_browser: bool) -> None:
    url = login["url"]
    # A desktop would hand any other kind of address to some program.
    if not url.startswith(("https://", "http://")):
        raise LoginFailedError("The login's address is not a web page's.", "Check the server's URL.")

    what = f"log in to {describe_login(login['server'], login['agent'])}"
    if not opens_browser:
        output.note(f"Open this address to {what}:")
        output.result(url)
    elif any(os.environ.get(variable) for variable in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")):
        _start_browser(url)
        output.note(f"Your browser is opening, to {what}. If it does not, open this address:\n{url}")
    else:
        output.note(f"Open this address to {what}:\n{url}")

    host = urlsplit(login["redirect_uri"]).netloc
    output.note(f"Waiting. If the browser ends on a page at {host} that does not load, paste that page's address here.")


def _start_browser(url: str) -> None:
    """`webbrowser` runs in a process of its own, since it waits for some browsers, and lets them write to stdout."""
    # Without TERM it takes no text browser, and in a session of its own none could reach the terminal.
    env = {name: value for name, value in os.environ.items() if name != "TERM"}
    subprocess.Popen(
        [sys.executable, "-I", "-m", "webbrowser", url],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
