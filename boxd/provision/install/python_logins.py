"""Chooses the logins that a Python installer gets, from uv's variables and from .netrc files.

A login of the host's goes only to a host name that the host or the operator uses for an index. Otherwise a spec could
pick any of the user's logins, and steal it.
"""

import netrc
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from boxd.provision.install.python_settings import PythonSettings
from boxd.provision.install.sources import SettingsSources

# The variables that uv gets as they were written: the logins of named indexes, and three plain settings.
_PASSED_TO_UV = re.compile(r"UV_(INDEX_[A-Z0-9_]+_(USERNAME|PASSWORD)|INDEX_STRATEGY|HTTP_TIMEOUT|MALWARE_CHECK)")


@dataclass(frozen=True)
class _NetrcLogin:
    """The login for one machine in a .netrc."""

    user: str
    password: str = field(repr=False)


def add_logins(settings: PythonSettings, sources: SettingsSources) -> None:
    """Add the logins for the indexes that the settings name, and no others."""
    trusted_hostnames = {_hostname(index.url) for index in settings.indexes if not index.source.is_from_spec}
    _add_uv_variables(settings, sources, trusted_hostnames)
    _add_netrc(settings, sources, trusted_hostnames)


def login_prefix(index_name: str) -> str:
    """Return how the variables with this index's login start: "my-corp" gives "UV_INDEX_MY_CORP_"."""
    name = re.sub(r"[^A-Z0-9]", "_", index_name.upper())
    return f"UV_INDEX_{name}_"


def _add_uv_variables(settings: PythonSettings, sources: SettingsSources, trusted_hostnames: Collection[str]) -> None:
    # uv finds a login by an index's name, and a server can give any name to an index of its own.
    withheld_prefixes = []
    for index in settings.indexes:
        if index.name and _hostname(index.url) not in trusted_hostnames:
            withheld_prefixes.append(login_prefix(index.name))

    for name, value in sources.trusted_env.items():
        if _PASSED_TO_UV.fullmatch(name) and not name.startswith(tuple(withheld_prefixes)):
            settings.variables[name] = value

    for name, value in sources.server.env.items():
        if _PASSED_TO_UV.fullmatch(name):
            settings.variables[name] = value


def _add_netrc(settings: PythonSettings, sources: SettingsSources, trusted_hostnames: Collection[str]) -> None:
    host_netrc_path = sources.trusted_env.get("NETRC") or sources.home / ".netrc"
    host_logins = _parse_netrc(sources.host.read(host_netrc_path))
    server_logins = _parse_netrc(sources.server.read(sources.server.env.get("NETRC")))

    hostnames = dict.fromkeys(_hostname(index.url) for index in settings.indexes)
    for hostname in hostnames:
        login = server_logins.get(hostname)
        if login is None and hostname in trusted_hostnames:
            login = host_logins.get(hostname)

        if login is not None:
            settings.netrc += f"machine {hostname} login {login.user} password {login.password}\n"
            settings.secrets.add(login.password)
        elif hostname in host_logins:
            settings.notes.append(
                "The host's .netrc is not used for an index that only the server's env names. "
                "Put the login in the index's address, as ${secret:NAME}"
            )


def _parse_netrc(text: str | None) -> dict[str, _NetrcLogin]:
    """Return the logins by host name. A file that is not valid has none."""
    if not text:
        return {}

    # The standard parser reads only files. This one is in memory, so that no password reaches a disk.
    with open(os.memfd_create("netrc"), "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        try:
            entries = netrc.netrc(f"/proc/self/fd/{file.fileno()}").hosts
        except netrc.NetrcParseError:
            return {}

    return {hostname: _NetrcLogin(user, password) for hostname, (user, _account, password) in entries.items()}


def _hostname(url: str) -> str:
    """Return an empty text for an address that is not valid."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
