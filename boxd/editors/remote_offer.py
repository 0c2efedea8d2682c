"""Works out the remote server that could take the place of an entry which runs mcp-remote.

No offer is made unless the server would behave as the entry does. No sentence here quotes a value, which may be a key.
"""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from boxd.commandline.forms import plain_line
from boxd.commandline.mcp_remote import McpRemoteCall, read_mcp_remote
from boxd.commandline.parsing import parse_command
from boxd.editors.entry import Reading
from boxd.editors.oauth_fields import read_scopes
from boxd.errors import BoxdError
from boxd.model.hosts import LOOPBACK_HOSTS
from boxd.model.raw import escape, secret_references
from boxd.model.server import parse_spec

_TRANSLATED = {
    *("--header", "--allow-http", "--ignore-tool", "--resource"),
    *("--static-oauth-client-info", "--static-oauth-client-metadata", "--client-metadata-url"),
    *("--client-credentials", "--authorization-server"),
}
# These only steer mcp-remote's own output, its wait for a login, or what boxd finds out by itself.
_NOT_NEEDED = {
    *("--debug", "--silent", "--transport", "--protocol"),
    *("--bind-host", "--auth-timeout", "--auth-success-url"),
}
# With the port, these make the callback's address. It matters only to an application that is registered already.
_CALLBACK_OPTIONS = ("--host", "--callback-path")
# The variables that change whom Node trusts or how it connects. The daemon goes by its own.
_CONNECTION_VARIABLE = re.compile(r"(?i)NODE_(?:EXTRA_CA_CERTS|TLS_\w+|USE_\w+|OPTIONS)|SSL_CERT_\w+|\w+_PROXY")
# As a spec has a ${NAME} that mcp-remote itself is to fill in.
_ESCAPED_VARIABLE = re.compile(r"\$\$\{(\w+)\}")
_OPTION_NAME = re.compile(r"--?[a-z][a-z0-9-]{0,40}(?==|$)")
# What a client knows about any server, local or remote.
_CLIENT_KEYS = ("enabled", "enabled_tools", "tool_timeout_sec")


@dataclass(frozen=True)
class RemoteOffer:
    """What can be done with an entry that runs mcp-remote. It has either a `spec` or an `obstacle`."""

    # The remote server that does the same.
    spec: dict[str, Any] | None = None
    # Why there is none.
    obstacle: str | None = None
    # What would be different.
    notes: list[str] = field(default_factory=list)

    @property
    def host(self) -> str:
        """The remote server's host, which unlike the rest of its address can hold no key."""
        assert self.spec
        return urlsplit(str(self.spec["url"])).netloc


class _NoEquivalentError(Exception):
    """The entry does something that a remote server cannot. The message is a sentence that says what."""


def find_remote_offer(reading: Reading, *, with_client_options: bool = True) -> RemoteOffer | None:
    """Return the offer for an entry, or None if it does not run mcp-remote.

    Without `with_client_options`, the spec leaves the entry's switches and timeouts to the client.
    """
    # An entry with a `box` has described the sandbox that it wants.
    if reading.has_box or not reading.spec.get("command"):
        return None
    try:
        line = plain_line([escape(reading.spec["command"]), *reading.spec["args"]])
        call = read_mcp_remote(parse_command(line.argv))
    except BoxdError:  # Whoever plans the entry reports that.
        return None
    if call is None:
        return None

    translation = _Translation(call, reading.spec["env"] | line.env, reading)
    try:
        spec = translation.make_spec()
        if with_client_options:
            _add_client_options(spec, reading.spec)
        secrets = _check_secrets(spec, reading.spec)
    except _NoEquivalentError as error:
        return RemoteOffer(obstacle=str(error))
    except BoxdError as error:
        return RemoteOffer(obstacle=error.message)
    notes = [f"It sends the stored secret {name}." for name in sorted(secrets)]
    return RemoteOffer(spec, notes=notes + translation.notes)


def _check_secrets(spec: dict[str, Any], local: dict[str, Any]) -> set[str]:
    """Return the stored secrets that a spec names. Raises if it is not valid, or names one that the entry does not.

    The user was asked only about those, and variables or quotes can piece the name of another together.
    """
    secrets = parse_spec(spec).secret_names()
    allowed = {name for text in (*local["args"], *local["env"].values()) for name in secret_references(text)}
    if not secrets <= allowed:
        raise _NoEquivalentError("Its pieces would together name a stored secret.")
    return secrets


def _add_client_options(spec: dict[str, Any], local: dict[str, Any]) -> None:
    spec |= {key: local[key] for key in _CLIENT_KEYS if key in local}
    if "disabled_tools" in local:
        spec["disabled_tools"] = list(dict.fromkeys([*spec.get("disabled_tools", ()), *local["disabled_tools"]]))
    if "startup_timeout_sec" in local["box"]:
        spec["box"]["startup_timeout_sec"] = local["box"]["startup_timeout_sec"]


class _Translation:
    """Turns one call of mcp-remote into a spec. The call's words and `env` are escaped, as a spec has them."""

    def __init__(self, call: McpRemoteCall, env: dict[str, str], reading: Reading) -> None:
        self.notes: list[str] = []
        self._call = call
        self._env = env
        self._reading = reading

    def make_spec(self) -> dict[str, Any]:
        self._check_options()
        self._check_surroundings()
        self._check_address()
        oauth = self._oauth()
        spec = {
            "url": self._call.url,
            "headers": self._headers(),
            "oauth": oauth,
            "disabled_tools": self._ignored_tools(),
        }

        not_needed = [option for option in self._call.options if option in _NOT_NEEDED]
        if "redirect_uri" not in oauth:
            not_needed += [option for option in _CALLBACK_OPTIONS if option in self._call.options]
            not_needed += ["its port"] if self._call.port else []
        if not_needed:
            self.notes.append(f"Not needed, since boxd connects and logs in by itself: {', '.join(not_needed)}.")
        return {key: value for key, value in spec.items() if value} | {"box": {}}

    def _check_options(self) -> None:
        unknown = [
            option for option in self._call.options if option not in {*_TRANSLATED, *_NOT_NEEDED, *_CALLBACK_OPTIONS}
        ]
        names = [found[0] for found in map(_OPTION_NAME.match, unknown) if found]
        if unknown or self._call.other_words:
            raise _NoEquivalentError(f"boxd has no equivalent of {', '.join(names) or 'one of its arguments'}.")

    def _check_surroundings(self) -> None:
        variables = [name for name in self._env if _CONNECTION_VARIABLE.fullmatch(name)]
        if variables:
            raise _NoEquivalentError(f"A remote server has no {', '.join(variables)} of its own.")
        rules = self._reading.rules
        if rules.denied_hosts or rules.only_hosts is not None:
            raise _NoEquivalentError("Its `sandbox` rules limit its hosts, and no sandbox holds a remote server.")

    def _check_address(self) -> None:
        url = self._call.url
        parse_spec({"url": url})
        if "$${" in url:
            raise _NoEquivalentError("Its address has a variable that nothing fills in.")
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname not in LOOPBACK_HOSTS and "--allow-http" not in self._call.options:
            raise _NoEquivalentError("Its address is not encrypted, which mcp-remote refuses without --allow-http.")
        if self._call.value("--resource") not in (None, url):
            raise _NoEquivalentError("boxd has no equivalent of a --resource that differs from the address.")

    def _headers(self) -> dict[str, str]:
        headers = self._call.headers()
        if len(headers) < len(self._call.options.get("--header", ())):
            raise _NoEquivalentError("A --header is repeated, or is not written as NAME:VALUE.")
        return {name: self._fill_in(value, "--header") for name, value in headers.items()}

    def _oauth(self) -> dict[str, Any]:
        oauth = self._client_info() | self._client_metadata()
        oauth["client_metadata_url"] = self._call.value("--client-metadata-url")
        oauth["issuer"] = self._call.value("--authorization-server")
        if "--client-credentials" in self._call.options:
            oauth["grant"] = "client_credentials"
        elif oauth.get("client_id") or oauth["client_metadata_url"]:
            oauth["redirect_uri"] = self._callback_address()
        return {key: value for key, value in oauth.items() if value}

    def _callback_address(self) -> str | None:
        """Return the address at which mcp-remote waits, which is the one that its application has registered."""
        port = self._call.port or self._call.callback_port(self._env)
        if port is None:
            self.notes.append("Its OAuth application may have to allow the callback address that `boxd login` uses.")
            return None
        host = self._call.value("--host") or "localhost"
        path = self._call.value("--callback-path") or "/oauth/callback"
        return f"http://{host}:{port}{path}"

    def _client_info(self) -> dict[str, Any]:
        option = "--static-oauth-client-info"
        info = self._json_object(option, known_keys={"client_id", "client_secret"})
        filled = {key: self._fill_in(value, option) for key, value in info.items()}
        if "${" in filled.get("client_id", ""):
            raise _NoEquivalentError("Its client_id is a stored secret, which that of a remote server cannot be.")
        return filled

    def _client_metadata(self) -> dict[str, Any]:
        metadata = self._json_object("--static-oauth-client-metadata", known_keys={"scope"})
        return {"scopes": read_scopes(metadata["scope"], "scope")} if metadata else {}

    def _ignored_tools(self) -> list[str]:
        names = list(self._call.options.get("--ignore-tool", ()))
        if any("*" in name for name in names):
            raise _NoEquivalentError("boxd disables a tool only by its whole name, and an --ignore-tool has a `*`.")
        if names:
            self.notes.append(
                "Unlike --ignore-tool, boxd tells capitals apart in a tool's name. Check with `boxd tools`."
            )
        return names

    def _json_object(self, option: str, *, known_keys: set[str]) -> dict[str, str]:
        """Return an option's value, which is JSON or @FILE. It is empty if the option is not given."""
        text = self._call.value(option)
        if text is None:
            return {}
        if text.startswith("@"):
            if not os.path.isabs(text[1:]):
                raise _NoEquivalentError(f"The file of {option} depends on the folder that it is started in.")
            self.notes.append(f"It is saved with what is now in {text[1:]}.")
            text = escape(self._reading.variables.read_file(text[1:]))
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = None

        if not isinstance(value, dict) or not all(isinstance(value.get(key, ""), str) for key in known_keys):
            raise _NoEquivalentError(f"{option} is not a JSON object with text for {' and '.join(sorted(known_keys))}.")
        if value.keys() - known_keys:
            raise _NoEquivalentError(f"Of {option}, boxd takes only {' and '.join(sorted(known_keys))}.")
        return value

    def _fill_in(self, text: str, option: str) -> str:
        """Fill in the variables of the entry's own `env`, as mcp-remote does."""

        def value_of(variable: re.Match[str]) -> str:
            if variable[1] not in self._env:
                raise _NoEquivalentError(f"Its {option} needs the variable {variable[1]}, which its `env` lacks.")
            return self._env[variable[1]]

        filled = _ESCAPED_VARIABLE.sub(value_of, text)
        if "$${" in filled:
            raise _NoEquivalentError(f"Its {option} has a variable that nothing fills in.")
        return filled
