"""Reads the arguments of mcp-remote, a program that passes stdio on to a remote server and logs in to that itself."""

import hashlib
import json
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass

from boxd.commandline.command import Command
from boxd.commandline.forms import program_name

_PACKAGE = re.compile(r"mcp-remote(?:@[\w.^~<>=*-]+)?")
_SCRIPT = "/mcp-remote/dist/proxy.js"
_HEADER = re.compile(r"(?P<name>[\w-]+):\s*(?P<value>.*)", re.ASCII)
_VARIABLE = re.compile(r"\$\{([^}]+)\}")
_TAKE_A_VALUE = {
    *("--header", "--header-file", "--header-command", "--header-command-timeout", "--transport", "--protocol"),
    *("--host", "--bind-host", "--callback-path", "--auth-success-url", "--auth-timeout", "--ignore-tool"),
    *("--static-oauth-client-info", "--static-oauth-client-metadata", "--client-metadata-url", "--resource"),
    *("--token-endpoint", "--authorization-server", "--authorize-param"),
    *("--connect-timeout", "--body-timeout", "--headers-timeout", "--ping-interval"),
}
_WITHOUT_A_CALLBACK = {"--no-oauth", "--client-credentials", "--device-code"}
# Its own choice of a port also depends on these.
_CHANGE_THE_PORT = {"--header-file", "--authorize-param", "--client-metadata-url", "--authorization-server"}
# Without a port in its arguments, it picks one of this range by a digest of its settings.
_OWN_PORTS = range(3335, 49151)


@dataclass(frozen=True)
class McpRemoteCall:
    """What a command line tells mcp-remote."""

    url: str
    # The port of the login's callback, if the line names one.
    port: int | None
    # The values of each option, in order. A switch has none.
    options: Mapping[str, list[str]]
    # The words that are neither of those.
    other_words: list[str]

    def value(self, option: str) -> str | None:
        """Return an option's first value, which is the one that counts."""
        return next(iter(self.options.get(option, ())), None)

    def headers(self) -> dict[str, str]:
        """Return the headers, with their variables as they are written. mcp-remote ignores one that is malformed."""
        found = map(_HEADER.fullmatch, self.options.get("--header", ()))
        return {header["name"]: header["value"] for header in found if header}

    def callback_port(self, env: Mapping[str, str]) -> int | None:
        """Return the port on which it will wait for a login. None if it will need none, or that cannot be told."""
        headers = self.headers()
        if _WITHOUT_A_CALLBACK & self.options.keys() or "authorization" in map(str.lower, headers):
            return None
        if self.port or _CHANGE_THE_PORT & self.options.keys():
            return self.port

        settings = [self.url, (self.value("--resource") or "").strip()]
        if headers:
            filled = {name: _VARIABLE.sub(lambda found: env.get(found[1], found[0]), headers[name]) for name in headers}
            settings.append(json.dumps(filled, sort_keys=True, separators=(",", ":"), ensure_ascii=False))
        text = "|".join(filter(None, settings))
        digest = hashlib.md5(text.encode(errors="replace"), usedforsecurity=False).hexdigest()
        return _OWN_PORTS[int(digest[:4], 16) % len(_OWN_PORTS)]


def read_mcp_remote(command: Command) -> McpRemoteCall | None:
    """Return what a command tells mcp-remote. None if it runs another program, or names no address."""
    arguments = _own_arguments(command)
    options: dict[str, list[str]] = {}
    positional = []
    words = iter(arguments)
    for word in words:
        if word in _TAKE_A_VALUE:
            options.setdefault(word, []).append(next(words, ""))
        elif word.startswith("-"):
            options.setdefault(word, [])
        else:
            positional.append(word)

    if not positional or not positional[0].lower().startswith(("http://", "https://")):
        return None
    url, *others = positional
    has_port = bool(others) and bool(re.fullmatch(r"[0-9]{1,5}", others[0]))
    port = int(others.pop(0)) if has_port else None
    return McpRemoteCall(url, port, options, others)


def _own_arguments(command: Command) -> tuple[str, ...]:
    """Return the words after mcp-remote's own name. Another program has none."""
    if command.tool and not _PACKAGE.fullmatch(command.tool):
        return ()
    if program_name(command.argv[0]) == "mcp-remote":
        return command.argv[1:]
    script = command.script or ""
    if command.script_index is not None and (script.endswith(_SCRIPT) or posixpath.basename(script) == "mcp-remote"):
        return command.argv[command.script_index + 1 :]
    return ()
