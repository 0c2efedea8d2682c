"""Decides which hosts the gate of an install lets through.

With `install_network = "indexes"`, an install reaches the indexes in use wherever they are, even on a private network.
It reaches any other host only at a public address, since a package may be fetched from a URL or from git.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from boxd.model.hosts import LOCALHOST, MAX_HOSTS, WEB_PORTS, Rule, is_host_name, parse_ipv4
from boxd.policy.plan import Plan
from boxd.provision.install import default_indexes
from boxd.provision.install.npm_settings import DEFAULT_REGISTRY
from boxd.provision.install.recipe import Recipe
from boxd.provision.install.settings import CA_FILE, InstallSettings

_PORT_BY_SCHEME = {"http": 80, "https": 443, "ssh": 22, "git": 9418}
_SOCKS_PORT = 1080
_HIGHEST_PORT = 65535
# The gate has a listener for each port, and can be handed only so many.
_MAX_PORTS = 20

# An address up to the end of its host and port.
_URL = re.compile(r"""(?<![a-z0-9+])[a-z][a-z0-9+]{1,20}://[^/\s?#"']+""", re.IGNORECASE)
# The host in git's short form, as in git@example.com:owner/name.
_HOST_IN_SCP_FORM = re.compile(r"\bgit@([\w.-]+):(?!\d+/)")
_PORT_IN_URL = re.compile(rb"://(?:[^/\s@]{1,300}@)?[\w.-]{1,253}:(\d{1,5})\b")


@dataclass(frozen=True)
class Reach:
    """The rules of an install's gate, and the proxy settings that the gate follows."""

    rules: tuple[Rule, ...]
    proxies: Mapping[str, str] = field(repr=False)
    # Set for a proxy that the gate cannot speak to. The installer then keeps its settings, and may reach that proxy.
    installer_uses_proxy: bool = False


@dataclass
class _IndexUrls:
    """The addresses of the indexes in use, by who names them. Those in a project's files are in neither list."""

    # Named by the host or by the operator.
    trusted: list[str] = field(default_factory=list)
    from_spec: list[str] = field(default_factory=list)


def install_reach(plan: Plan, recipe: Recipe, settings: InstallSettings) -> Reach:
    """Work out what an install that has a gate may reach. This may run uv and npm, so call it in a thread."""
    proxies = settings.proxies(for_npm="node" in recipe.ecosystems)
    rules = list(plan.install_hosts or ())
    if not plan.install_indexes:
        return Reach(tuple(rules), proxies)

    https_proxy = proxies.get("HTTPS_PROXY") or proxies.get("ALL_PROXY") or ""
    uses_socks = https_proxy.lower().startswith("socks")
    default_urls = _default_index_urls(recipe, settings)
    index_urls = _configured_index_urls(recipe, settings)

    trusted_urls = list(default_urls)
    if https_proxy and "python" in recipe.ecosystems and not settings.python.default:
        # Behind a proxy there may be no outside DNS, and then only the hosts that are named here are reached.
        trusted_urls += default_indexes.python_file_hosts(proxies, settings.files.get(CA_FILE, ""))
    trusted_urls += index_urls.trusted
    if uses_socks:
        trusted_urls.append(https_proxy)
    rules += rules_for_indexes(trusted_urls)

    spec_rules = rules_for_indexes(_urls_in_command(plan) + index_urls.from_spec)[:MAX_HOSTS]
    # If the profile locks `install_network`, a spec must not widen it. Its hosts then count only as public ones.
    # So do those of a bundle's command, which a stranger has written.
    is_bundle = plan.project is not None and plan.project.bundle is not None
    if not plan.network_ceilings["install_network"].locked and not is_bundle:
        rules += spec_rules

    rules.append(_rule_for_public_hosts(recipe, spec_rules, default_urls))
    if uses_socks:
        return Reach(tuple(rules), proxies={}, installer_uses_proxy=True)
    return Reach(tuple(rules), proxies)


def _default_index_urls(recipe: Recipe, settings: InstallSettings) -> list[str]:
    urls = list(default_indexes.python_index())
    if "node" in recipe.ecosystems and DEFAULT_REGISTRY not in settings.npm.registries:
        urls += default_indexes.npm_registry()
    return urls


def _configured_index_urls(recipe: Recipe, settings: InstallSettings) -> _IndexUrls:
    urls = _IndexUrls()
    if "python" in recipe.ecosystems:
        for index in settings.python.indexes:
            if index.source.is_from_spec:
                urls.from_spec.append(index.url)
            else:
                urls.trusted.append(index.url)

    if "node" in recipe.ecosystems:
        for key, url in settings.npm.registries.items():
            if key in settings.npm.server_registry_keys:
                urls.from_spec.append(url)
            else:
                urls.trusted.append(url)
    return urls


def _urls_in_command(plan: Plan) -> list[str]:
    """Return the addresses in the setup, and in what the command installs. The server's arguments do not count."""
    words = list(plan.setup or ())
    if plan.command:
        words += [plan.command.tool or "", *plan.command.packages, *plan.command.installer_options]
    text = " ".join(words)

    ssh_urls = [f"ssh://{host}" for host in _HOST_IN_SCP_FORM.findall(text)]
    return _URL.findall(text) + ssh_urls


def _rule_for_public_hosts(recipe: Recipe, spec_rules: Iterable[Rule], default_urls: Iterable[str]) -> Rule:
    """Allow every public host, on the usual ports and on those that the spec or a manifest names."""
    ports = list(_PORT_BY_SCHEME.values())
    for rule in spec_rules:
        ports += rule.ports
    ports += _ports_in_manifests(recipe)
    open_ports = tuple(dict.fromkeys(ports))[:_MAX_PORTS]

    mirrors = tuple(rule.host for rule in rules_for_indexes(default_urls))
    return Rule("*", open_ports, public_only=True, matches_addresses=True, mirrors=mirrors)


def _ports_in_manifests(recipe: Recipe) -> list[int]:
    ports: set[int] = set()
    for content in recipe.files.values():
        ports.update(int(digits) for digits in _PORT_IN_URL.findall(content))
    return sorted(port for port in ports if 0 < port <= _HIGHEST_PORT)


def rules_for_indexes(urls: Iterable[str]) -> list[Rule]:
    """Return the rules that allow these addresses, in order and without repeats."""
    rules = []
    for url in urls:
        rule = _rule_for(url)
        if rule:
            rules.append(rule)
    return list(dict.fromkeys(rules))


def _rule_for(url: str) -> Rule | None:
    """Return None for an address that is not valid, which is left for the installer to complain of."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").removesuffix(".").encode("idna").decode()
        port = parts.port or _default_port(parts.scheme)
    except ValueError:
        return None

    if not port:
        return None
    if host in ("localhost", str(LOCALHOST), "0.0.0.0"):
        return Rule("localhost", (port,), LOCALHOST)
    if not is_host_name(host) and not parse_ipv4(host):
        return None

    # An index on plain HTTP often redirects to HTTPS.
    ports = WEB_PORTS if port == _PORT_BY_SCHEME["http"] else (port,)
    return Rule(host, ports, anywhere=True)


def _default_port(scheme: str) -> int | None:
    if scheme.startswith("socks"):
        return _SOCKS_PORT
    # In a scheme like git+https, the last part is the one that is spoken on the network.
    transport = scheme.rpartition("+")[2]
    return _PORT_BY_SCHEME.get(transport)
