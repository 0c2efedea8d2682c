"""The things that a user can do about an error or a warning, and their form in JSON."""

import json
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from enum import StrEnum
from typing import Any, ClassVar, Self

# Takes the secrets out of a text.
Mask = Callable[[str], str]


class BoxKey(StrEnum):
    """The keys under a spec's `box`."""

    BROWSER = "browser"
    BUILD = "build"
    BUNDLE = "bundle"
    CONSTRAINTS = "constraints"
    CPUS = "cpus"
    DISK_MB = "disk_mb"
    EXCLUDE_NEWER = "exclude_newer"
    HOST_PATH = "host_path"
    HOST_PATH_MODE = "host_path_mode"
    IMAGE = "image"
    INSTALL_NETWORK = "install_network"
    MEMORY_MB = "memory_mb"
    MOUNTS = "mounts"
    NETWORK = "network"
    NODE = "node"
    PACKAGES = "packages"
    PERSIST = "persist"
    PIDS_LIMIT = "pids_limit"
    PORTS = "ports"
    PROFILE = "profile"
    PYTHON = "python"
    READ_ONLY_ROOTFS = "read_only_rootfs"
    SESSION = "session"
    SESSION_GROUP = "session_group"
    SETUP = "setup"
    STARTUP_TIMEOUT_SEC = "startup_timeout_sec"


@dataclass(frozen=True)
class Fix(ABC):
    """One thing that a user can do about an error or a warning."""

    # Names the class in JSON. Clients depend on it, so it never changes.
    kind: ClassVar[str]

    _: KW_ONLY
    # The clause that opens its sentence, such as "If it is only slow". It may be empty.
    purpose: str = ""

    @abstractmethod
    def action(self) -> str:
        """What to do, as a clause that starts in lower case."""

    def sentence(self, action: str | None = None) -> str:
        """The purpose and the action as one sentence. A client may give its own words for the action."""
        action = action or self.action()
        if self.purpose:
            return f"{self.purpose}, {action}."
        return f"{action[0].upper()}{action[1:]}."

    def masked(self, mask: Mask) -> Self:
        """A copy in which `mask` has rewritten every free text."""
        changes: dict[str, Any] = {}
        for name, value in asdict(self).items():
            if isinstance(value, tuple):
                changes[name] = tuple(map(mask, value))
            elif isinstance(value, str) and not isinstance(value, BoxKey):
                changes[name] = mask(value)
        return replace(self, **changes)

    def as_json(self) -> dict[str, Any]:
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        return {"kind": self.kind, "text": self.sentence(), **values}


@dataclass(frozen=True)
class SpecChange(Fix):
    """A fix that changes the spec of the server that the error or the warning is about."""

    _: KW_ONLY
    # The saved server to edit. None if the spec is not saved.
    server: str | None = None


@dataclass(frozen=True)
class AddHost(SpecChange):
    """Add a host that the gate refused to one of the spec's host lists."""

    kind = "add_host"

    entry: str
    key: BoxKey = BoxKey.NETWORK
    profile: str = "default"
    # The entries that the server has from its profile. A list of its own replaces them, so it must repeat them.
    inherited: tuple[str, ...] = ()
    # Whether the profile's ceilings must admit the host first.
    is_beyond_ceiling: bool = False

    def action(self) -> str:
        option = "--" + self.key.replace("_", "-")
        options = shlex.join(word for entry in (*self.inherited, self.entry) for word in (option, entry))
        if self.server:
            action = f"run `boxd edit {shlex.quote(self.server)} {options}`"
        else:
            action = f"add `{options}` before the `--` of its `boxd run`"
            if self.inherited:
                action += f", or add it to {self.key} under [profiles.{self.profile}.defaults] in boxd.toml"
        if self.is_beyond_ceiling:
            return f"add it to the ceilings of the profile {self.profile!r} in boxd.toml, and {action}"
        return action


@dataclass(frozen=True)
class GiveNetwork(SpecChange):
    """Give a server that has no network the hosts that it is known to need."""

    kind = "give_network"

    entries: tuple[str, ...]

    def options(self) -> str:
        return shlex.join(word for entry in self.entries for word in ("--network", entry))

    def action(self) -> str:
        return f"add {self.options()}"


@dataclass(frozen=True)
class AddPort(SpecChange):
    """Offer one more port of the sandbox on the host's loopback, for a login's callback."""

    kind = "add_port"

    # None if it is not known which port the server listens on.
    port: int | None = None

    def action(self) -> str:
        option = f"--port {self.port or 'PORT'}"
        if self.server:
            return f"run `boxd edit {shlex.quote(self.server)} {option}`"
        return f"add `{option}` before the `--` of its `boxd run`"


@dataclass(frozen=True)
class OpenAddress(Fix):
    """Log in at the address that a server has printed. The server chose it, so show the host, and never open it."""

    kind = "open_address"

    address: str
    host: str

    def action(self) -> str:
        return f"if you trust {self.host} with that, open {self.address} in your browser"


@dataclass(frozen=True)
class AddMount(SpecChange):
    """Give the server a host path.

    No reply may show a value of the spec's `env`. A path that is such a value is therefore written `$NAME`.
    """

    kind = "add_mount"

    # None leaves the choice of a directory to the user. It is then called DIR.
    source: str | None
    writable: bool = False
    must_be_created: bool = False
    # The mount root to allow first, if the source is under none.
    new_root: str | None = None
    # A variable that points the server at the mount, as NAME=VALUE.
    variable: str | None = None

    def preparations(self) -> list[str]:
        """The shell commands that must run before the mount can be added."""
        commands = []
        if self.source and self.must_be_created:
            commands.append(f"mkdir -p {_path_for_a_shell(self.source)}")
        if self.new_root:
            commands.append(f"boxd allow {_path_for_a_shell(self.new_root)}")
        return commands

    def options(self) -> str:
        options = f"--mount {_path_for_a_shell(self.source or 'DIR')}"
        if self.writable:
            options += ":rw"
        if self.variable:
            options += f" --env {shlex.quote(self.variable)}"
        return options

    def action(self) -> str:
        action = f"add {self.options()}"
        if self.source is None:
            action += ", with a directory of your choice"
        if self.preparations():
            return f"run `{' && '.join(self.preparations())}`, and {action}"
        return action


def _path_for_a_shell(path: str) -> str:
    is_a_variable = path.startswith("$") and path[1:].isidentifier()
    # With `:?` the shell stops if the variable is not set. An empty path would mean the current directory.
    return f'"${{{path[1:]}:?}}"' if is_a_variable else shlex.quote(path)


@dataclass(frozen=True)
class RaiseLimit(SpecChange):
    """Raise a limit that the server ran into."""

    kind = "raise_limit"

    key: BoxKey
    current: int | float
    # The most that its profile allows, if that is known.
    ceiling: int | float | None = None

    def action(self) -> str:
        return f"raise box.{self.key}"


@dataclass(frozen=True)
class LowerLimit(SpecChange):
    """Ask for no more than the profile's ceiling."""

    kind = "lower_limit"

    key: BoxKey
    ceiling: int | float
    profile: str

    def alternative(self) -> str:
        """What to do instead, if the server does need more."""
        return f"raise {self.key} under [profiles.{self.profile}.ceilings] in boxd.toml"

    def action(self) -> str:
        return f"ask for at most {self.ceiling:g}, or {self.alternative()}"


@dataclass(frozen=True)
class SetOption(SpecChange):
    """Set one of the spec's `box` options."""

    kind = "set_option"

    key: BoxKey
    # None leaves the choice to the user.
    value: str | None = None

    def action(self) -> str:
        if self.value is None:
            return f"set box.{self.key}"
        return f"set box.{self.key} to {json.dumps(self.value, ensure_ascii=False)}"


@dataclass(frozen=True)
class UnsetOption(SpecChange):
    """Remove one of the spec's `box` options, so that the profile decides it."""

    kind = "unset_option"

    key: BoxKey

    def action(self) -> str:
        return f"remove box.{self.key} from the spec"


@dataclass(frozen=True)
class SetVariable(SpecChange):
    """Give the server a variable that it asks for. Only the user knows its value."""

    kind = "set_variable"

    name: str

    def action(self) -> str:
        option = f"--env {shlex.quote(self.name)}=VALUE"
        if self.server:
            return f"run `boxd edit {shlex.quote(self.server)} {option}`"
        return f"pass `{option}` to boxd, before any `--`"


@dataclass(frozen=True)
class AddArguments(SpecChange):
    """Add arguments to the end of the server's command."""

    kind = "add_arguments"

    # A word in capitals stands for a value that the user must choose.
    arguments: tuple[str, ...]
    # The command as it is now. It is empty where that is not known, or has a key in it.
    command: tuple[str, ...] = ()

    def action(self) -> str:
        if self.server is None:
            return f"add `{shlex.join(self.arguments)}` to the end of the command that follows the `--`"
        words = ["boxd", "edit", self.server, "--", *(self.command or ["COMMAND"]), *self.arguments]
        action = f"run `{shlex.join(words)}`"
        return action if self.command else f"{action}, with its present command for COMMAND"


@dataclass(frozen=True)
class CorrectFields(Fix):
    """Correct the values that a spec cannot have. Only its author knows the right ones."""

    kind = "correct_fields"

    # As the error's message names them, such as `box.mounts.0`.
    fields: tuple[str, ...]

    def action(self) -> str:
        return "correct those fields" if len(self.fields) > 1 else "correct that field"


@dataclass(frozen=True)
class AllowRoot(Fix):
    """Add a directory to the daemon's mount roots."""

    kind = "allow_root"

    path: str

    def action(self) -> str:
        return f"run `boxd allow {shlex.quote(self.path)}`"


@dataclass(frozen=True)
class SetSecret(Fix):
    """Store a secret that a spec names."""

    kind = "set_secret"

    name: str

    def action(self) -> str:
        return f"run `boxd secret set {shlex.quote(self.name)}`"


@dataclass(frozen=True)
class GiveKey(Fix):
    """Give a key to a remote server that has refused a request without one."""

    kind = "give_key"

    def action(self) -> str:
        return "give it its key in `headers`, as with --header 'Authorization: Bearer ${secret:NAME}'"


@dataclass(frozen=True)
class LogIn(Fix):
    """Log in to a remote server."""

    kind = "log_in"

    server: str
    # None for the login of the callers that are no agent.
    agent: str | None = None

    def action(self) -> str:
        words = ["boxd", "login", self.server]
        if self.agent:
            words += ["--agent", self.agent]
        return f"run `{shlex.join(words)}`"


@dataclass(frozen=True)
class UpdateServer(Fix):
    """Install a server's dependencies afresh."""

    kind = "update_server"

    # None for a server that has no name to be updated by.
    server: str | None

    def action(self) -> str:
        if self.server is None:
            return "run it once with `boxd run --name NAME`, then run `boxd update NAME`"
        # Without the option, a server from `boxd install` would get another version.
        return f"run `boxd update {shlex.quote(self.server)} --dependencies`"


@dataclass(frozen=True)
class EnableServer(Fix):
    """Let clients use a server that is disabled."""

    kind = "enable_server"

    server: str

    def action(self) -> str:
        return f"run `boxd enable {shlex.quote(self.server)}`"


@dataclass(frozen=True)
class GiveServer(Fix):
    """Give an agent one more server."""

    kind = "give_server"

    agent: str
    server: str
    # The servers that it has. `boxd agent set` switches off each that is not named, so it must repeat them.
    kept: tuple[str, ...] = ()

    def action(self) -> str:
        words = ["boxd", "agent", "set", self.agent]
        for server in (*self.kept, self.server):
            words += ["--server", server]
        return f"an admin can run `{shlex.join(words)}`"


@dataclass(frozen=True)
class TrustTools(Fix):
    """Review and accept a server's new or changed tools."""

    kind = "trust_tools"

    server: str

    def action(self) -> str:
        # A model may read this, and it must not take the approval for its own job.
        return f"ask the operator to run `boxd trust {shlex.quote(self.server)}`, which shows the difference"


@dataclass(frozen=True)
class InstallOnHost(Fix):
    """Install a missing program on the daemon's machine, whose programs a bubblewrap sandbox runs."""

    kind = "install_on_host"

    # The Debian packages that have it, with spaces between them, if they are known.
    packages: str | None = None

    def action(self) -> str:
        action = "install it with the system's package manager"
        if self.packages:
            action += f" (on Debian, `sudo apt-get install {shlex.join(self.packages.split())}`)"
        return action


@dataclass(frozen=True)
class UseBubblewrap(Fix):
    """Have the daemon use bubblewrap, where Docker does not work."""

    kind = "use_bubblewrap"

    def action(self) -> str:
        return (
            'set backend = "bubblewrap" in boxd.toml and run `boxd shutdown`; '
            "for a service, `boxd service install` instead"
        )


@dataclass(frozen=True)
class NameClient(Fix):
    """Say which client a config file belongs to, since clients read it differently."""

    kind = "name_client"

    # The clients that it may be, if only a few.
    candidates: tuple[str, ...] = ()

    def action(self) -> str:
        options = [f"--client {client}" for client in self.candidates] or ["--client"]
        return f"pass {' or '.join(options)}"


@dataclass(frozen=True)
class NameWorkspace(Fix):
    """Say which folder the client has open, since a path in its config file starts there."""

    kind = "name_workspace"

    def action(self) -> str:
        return "pass --workspace DIR, or write the whole path"


FIX_CLASSES: dict[str, type[Fix]] = {
    each.kind: each
    for each in (
        *(AddHost, GiveNetwork, AddMount, RaiseLimit, LowerLimit, SetOption, UnsetOption, CorrectFields),
        *(AddPort, OpenAddress),
        *(SetVariable, AddArguments),
        *(AllowRoot, SetSecret, GiveKey, LogIn, UpdateServer, EnableServer, GiveServer, TrustTools),
        *(InstallOnHost, UseBubblewrap, NameClient, NameWorkspace),
    )
}


def fixes_from_json(data: object) -> tuple[Fix, ...] | None:
    """The fixes that `as_json` wrote. None if one is malformed, or is of a kind that only a newer boxd knows."""
    if not isinstance(data, list):
        return None
    try:
        return tuple(map(_fix_from_json, data))
    except (KeyError, TypeError, ValueError):
        return None


def _fix_from_json(data: Any) -> Fix:
    fix_class = FIX_CLASSES[data["kind"]]
    values = {field.name: _checked(data[field.name], field.type) for field in fields(fix_class) if field.name in data}
    return fix_class(**values)


def _checked(value: Any, expected: Any) -> Any:
    """A value from JSON, as a field of the type `expected` holds it."""
    if expected is BoxKey:
        return BoxKey(value)
    if expected == tuple[str, ...]:
        return tuple(_checked(item, str) for item in _checked(value, list))
    if not isinstance(value, expected):
        raise TypeError(f"expected {expected}")
    return value


def with_fixes(text: str, fixes: Iterable[Fix], word: Callable[[Fix], str] = Fix.sentence) -> str:
    """The text, and after it a sentence for each fix."""
    return " ".join(filter(None, [text, *map(word, fixes)]))


def for_saved_server(fixes: Iterable[Fix], server: str) -> tuple[Fix, ...]:
    """The same fixes, with the name of the saved server in those that change its spec."""
    return tuple(replace(fix, server=server) if isinstance(fix, SpecChange) else fix for fix in fixes)
