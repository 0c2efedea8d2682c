"""Combines what the host, the operator and the server say to uv and pip into the settings of one install."""

from boxd.errors import BoxdError
from boxd.provision.install.python_config import PythonConfig, merge_configs, read_config, read_host_config
from boxd.provision.install.python_logins import add_logins
from boxd.provision.install.python_settings import Index, PythonSettings
from boxd.provision.install.sources import SettingsSources


def read_python_settings(sources: SettingsSources) -> PythonSettings:
    """Read all three sources and combine them. This reads files, so call it in a thread."""
    host = read_host_config(sources)
    operator = read_config(sources.operator)
    server = read_config(sources.server)

    # The operator can replace or lift a setting of the host's.
    trusted = merge_configs([operator, host])
    trusted.extras = operator.extras or host.extras

    settings = _add_server_config(trusted, server)
    _check_indexes_on_disk(settings, sources)
    add_logins(settings, sources)
    return settings


def _add_server_config(trusted: PythonConfig, server: PythonConfig) -> PythonSettings:
    """Let the server name its own indexes and add restrictions, but lift no restriction."""
    trusted_cutoffs = _cutoffs(trusted)

    # A package's own cutoff is an exception to the general one, so the server's count only if the user has no cutoff.
    package_cutoffs = trusted.package_cutoffs or []
    if not package_cutoffs and not trusted_cutoffs:
        package_cutoffs = server.package_cutoffs or []

    # To forbid a package's wheels would be a way around a ban on building it.
    no_binary = list(trusted.no_binary or [])
    if not trusted.only_binary:
        no_binary += server.no_binary or []

    return PythonSettings(
        default=server.default or trusted.default,
        extras=server.extras + trusted.extras,
        links=server.links + trusted.links,
        insecure_hosts=list(dict.fromkeys(server.insecure_hosts + trusted.insecure_hosts)),
        no_index=bool(server.no_index or trusted.no_index),
        require_hashes=bool(server.require_hashes or trusted.require_hashes),
        cutoffs=_cutoffs(server) + trusted_cutoffs,
        package_cutoffs=package_cutoffs,
        only_binary=(server.only_binary or []) + (trusted.only_binary or []),
        no_binary=no_binary,
        constraints=server.constraints + trusted.constraints,
        problems=[problem for problem in (server.problem, trusted.problem) if problem],
    )


def _cutoffs(config: PythonConfig) -> list[str]:
    """Return the config's cutoff as a list, which is empty if it has none or switches it off."""
    if config.cutoff is None or config.cutoff == "false":
        return []
    return [config.cutoff]


def _check_indexes_on_disk(settings: PythonSettings, sources: SettingsSources) -> None:
    """Drop each index that is a directory on the host, or record it as a problem.

    The host's disk is not in the sandbox, and an installer skips an index that is missing. That is harmless only for
    the user's pages of links and pip-style extra indexes, which have never kept a name from the public index.
    """
    required = [settings.default] if settings.default else []
    required += [index for index in settings.extras if index.must_win]
    required += [index for index in settings.links if index.source.is_from_spec]

    for index in settings.indexes:
        if index.is_remote:
            continue
        if index in required:
            settings.problems.append(_index_on_disk_error(index, sources))
        else:
            _drop_index(settings, index)


def _drop_index(settings: PythonSettings, index: Index) -> None:
    settings.links = [other for other in settings.links if other != index]
    settings.extras = [other for other in settings.extras if other != index]

    note = f"Packages on the host's disk, which {index.named_by} names, are not used"
    if note not in settings.notes:
        settings.notes.append(note)


def _index_on_disk_error(index: Index, sources: SettingsSources) -> BoxdError:
    message = (
        f"The index that {index.named_by} names is not an http(s) address, so the installer's sandbox cannot reach "
        "it. No other index is tried in its place."
    )
    advice = "Serve it over HTTP, as `python3 -m http.server --bind 127.0.0.1` does, and name that address."
    if index.source is sources.host:
        advice += " An index under [install] env in boxd.toml replaces the host's."
    return index.source.error(message, advice)
