"""Decides what an install of Debian packages may use and reach, and has the backend do it."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import urlsplit

from boxd.backends import Egress, Image, Report
from boxd.backends.packages import PackageInstall, Packages
from boxd.backends.protocol import PackageImages
from boxd.gate import Gate, Refusal, first_of_each
from boxd.model.config import Config
from boxd.model.hosts import MAX_HOSTS, WEB_PORTS, Rule
from boxd.policy.plan import Limits, Plan
from boxd.provision.install.reach import rules_for_indexes
from boxd.provision.install.settings import CA_FILE, install_settings
from boxd.tasks import in_thread
from boxd.telemetry.redactor import Redactor

# Only the distributions decide where the names in these domains lead, unless a company's DNS points them at its mirror.
_DISTRIBUTION_DOMAINS = (".debian.org", ".ubuntu.com")
_APT_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


async def install_packages(
    images: PackageImages,
    base: Image,
    packages: Packages,
    plan: Plan,
    config: Config,
    on_refusal: Callable[[Refusal, Report], None],
    report: Report,
) -> Image:
    """Make an image with these packages, within the plan's `install_network` and the limits under [install].

    All servers share the result, so nothing else of the plan has a say in it: no variable, no key and no mount.
    """
    settings = await in_thread(install_settings, config.install, dict(os.environ))
    redactor = Redactor(settings.secrets)
    proxies = settings.proxies(for_npm=False)
    apt_proxies = _proxies_for_apt(proxies, plan, config)

    def report_line(line: str) -> None:
        report(redactor.redact_without_cutting(line))

    with contextlib.ExitStack() as opened:

        def open_gate(sources: Sequence[str]) -> Egress:
            note_refusal = first_of_each(lambda refusal: on_refusal(refusal, report_line))
            rules = source_rules(sources, plan, config)
            rules += rules_for_indexes(url for name, url in apt_proxies.items() if name != "no_proxy")
            gate = Gate(rules, config.gate, {} if apt_proxies else proxies, note_refusal)
            opened.callback(gate.close)
            return gate

        install = PackageInstall(
            packages=packages,
            limits=Limits(config.install.cpus, config.install.memory_mb, config.install.pids_limit),
            max_size_mb=config.limits.max_cache_mb,
            max_silence_sec=plan.startup_timeout_sec,
            network=plan.install_network,
            open_gate=None if plan.install_hosts is None else open_gate,
            proxies=apt_proxies,
            certificates=settings.files.get(CA_FILE, ""),
        )
        return await images.make(base, install, report_line)


def source_rules(sources: Sequence[str], plan: Plan, config: Config) -> list[Rule]:
    """Return what the gate allows for an image that has these package sources.

    With "indexes", a source is reached wherever it is if the operator chose the image, or if it is the distribution's.
    Any other is reached only at a public address, or a stranger's image could open the local network to itself.
    """
    rules = list(plan.install_hosts or ())
    if not plan.install_indexes:
        return rules

    trusts_all = is_operators_image(plan, config)
    trusted = [url for url in sources[:MAX_HOSTS] if trusts_all or _is_of_a_distribution(url)]
    public_hosts = Rule("*", WEB_PORTS, public_only=True, matches_addresses=True)
    return [*rules, *rules_for_indexes(trusted), public_hosts]


def is_operators_image(plan: Plan, config: Config) -> bool:
    """Tell whether a plan's image is boxd's own, or one that boxd.toml names."""
    of_profiles = [profile.defaults.image for profile in config.profiles.values()]
    return plan.session.image in (None, config.image, *of_profiles)


def _is_of_a_distribution(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.port is None and (parts.hostname or "").endswith(_DISTRIBUTION_DOMAINS)
    except ValueError:
        return False


def _proxies_for_apt(proxies: Mapping[str, str], plan: Plan, config: Config) -> dict[str, str]:
    """Return the proxy variables that apt gets. If there are none, its gate goes through the proxy in its place.

    Debian's sources speak plain HTTP, and most proxies refuse the gate a tunnel to that port. So apt speaks to the
    proxy itself where that is safe: the operator has chosen the image, and no host list is to be enforced.
    """
    variables = {name: proxies[name] for name in _APT_PROXY_VARIABLES if proxies.get(name)}
    if plan.install_network:
        return variables
    if not (plan.install_indexes and is_operators_image(plan, config) and "://" in variables.get("http_proxy", "")):
        return {}
    # Only the gate knows where these hosts are.
    direct = ["localhost", *(rule.host.removeprefix("*") for rule in plan.install_hosts or () if rule.address)]
    return variables | {"no_proxy": ",".join(filter(None, (variables.get("no_proxy"), *direct)))}
