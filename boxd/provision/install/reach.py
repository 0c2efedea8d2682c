"""What the gate of an install lets through."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from boxd.model.hosts import LOCALHOST, MAX_HOSTS, WEB_PORTS, Rule, is_host_name, parse_ipv4
from boxd.policy.plan import Plan
from boxd.provision.install import default_indexes
from boxd.provision.install.recipe import Recipe
from boxd.provision.install.settings import Settings

_USUAL_PORTS = {"http": 80, "https": 443, "ssh": 22, "git": 9418}
_SOCKS_PORT = 1080
_URL = re.compile(r"""(?<![a-z0-9+])[a-z][a-z0-9+]{1,20}://[^/\s?#"']+""", re.IGNORECASE)
# git's short form, as in git@example.com:owner/name.
_SCP_FORM = re.compile(r"\bgit@([\w.-]+):(?!\d+/)")
_URL_WITH_PORT = re.compile(rb"://(?:[^/\s@]{1,300}@)?[\w.-]{1,253}:(\d{1,5})\b")
# The gate has a listener for each port, and can be handed only so many.
_MAX_PORTS = 20


@dataclass(frozen=True)
class Reach:
    """The rules of an install's gate, and the proxy settings that the gate follows."""

    rules: tuple[Rule, ...]
    proxies: Mapping[str, str] = field(repr=False)
    # Set for a proxy that the gate cannot speak to. The installer then keeps its settings, and may reach that proxy.
    installer_uses_proxy: bool = False


def install_reach(plan: Plan, recipe: Recipe, settings: Settings) -> Reach:
    """For a plan whose install has a gate. This blocks."""
    ecosystems = recipe.ecosystems
    proxies = settings.proxies(for_npm="node" in ecosystems)
    rules = list(plan.install_hosts or ())
    if not plan.install_indexes:
        return Reach(tuple(rules), proxies)

    defaults = list(default_indexes.python_index())
    if "node" in ecosystems and "registry" not in settings.npm.registries:
        defaults += default_indexes.npm_registry()
    # The operator's and the host's addresses, and those that the spec names. A project's files are neither.
    usual = list(defaults)
    has_proxy = proxies.get("HTTPS_PROXY") or proxies.get("ALL_PROXY")
    if "python" in ecosystems and has_proxy and not settings.python.default:
        # Behind a proxy there may be no outside DNS, and then only the hosts that are named here are reached.
        usual += default_indexes.python_file_hosts(proxies, settings.files.get("ca.pem", ""))
    from_spec = _named_by_the_command(plan)
    if "python" in ecosystems:
        for index in settings.python.indexes:
            (from_spec if index.source.is_a_servers else usual).append(index.url)
    if "node" in ecosystems:
        for key, url in settings.npm.registries.items():
            (from_spec if key in settings.npm.servers_own else usual).append(url)
    socks_proxy = _socks_proxy(proxies)
    if socks_proxy:
        usual.append(socks_proxy)

    rules += _rules_for(usual)
    asked_for = _rules_for(from_spec)[:MAX_HOSTS]
    # Under a lock a spec must not widen what is reached, so its hosts count only as public ones.
    if not plan.leeway["install_network"].locked:
        rules += asked_for
    ports = [*_USUAL_PORTS.values(), *(port for rule in asked_for for port in rule.ports), *_ports_in(recipe)]
    open_ports = tuple(dict.fromkeys(ports))[:_MAX_PORTS]
    mirrors = tuple(rule.host for rule in _rules_for(defaults))
    rules.append(Rule("*", open_ports, public_only=True, matches_addresses=True, mirrors=mirrors))
    return Reach(tuple(rules), {} if socks_proxy else proxies, installer_uses_proxy=bool(socks_proxy))


def _named_by_the_command(plan: Plan) -> list[str]:
    """The addresses in what it installs. The server's own arguments are none of the installer's business."""
    assert plan.command
    command = plan.command
    text = " ".join((command.tool or "", *command.packages, *command.installer_options))
    return [*_URL.findall(text), *(f"ssh://{host}" for host in _SCP_FORM.findall(text))]


def _socks_proxy(proxies: Mapping[str, str]) -> str | None:
    proxy = proxies.get("HTTPS_PROXY") or proxies.get("ALL_PROXY") or ""
    return proxy if proxy.lower().startswith("socks") else None


def _rules_for(urls: Iterable[str]) -> list[Rule]:
    """An address that is not valid gets none, and is left for the installer to complain of."""
    rules = []
    for url in urls:
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            host = (parts.hostname or "").removesuffix(".").encode("idna").decode()
            port = parts.port or _usual_port(parts.scheme)
            if port and host in ("localhost", str(LOCALHOST), "0.0.0.0"):
                rules.append(Rule("localhost", (port,), LOCALHOST))
            elif port and (is_host_name(host) or parse_ipv4(host)):
                # An index on plain HTTP often redirects to HTTPS.
                rules.append(Rule(host, WEB_PORTS if port == 80 else (port,), anywhere=True))
    return list(dict.fromkeys(rules))


def _usual_port(scheme: str) -> int | None:
    return _SOCKS_PORT if scheme.startswith("socks") else _USUAL_PORTS.get(scheme.rpartition("+")[2])


def _ports_in(recipe: Recipe) -> list[int]:
    """The ports that the manifests' addresses name, which are opened on public hosts alone."""
    found = {int(port) for content in recipe.files.values() for port in _URL_WITH_PORT.findall(content)}
    return sorted(port for port in found if 0 < port < 65536)
