"""Works out the `boxd run` command that is to stand before one entry's own, and tries the result."""

import os
import shlex
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from boxd.cli import fixes, output
from boxd.cli.editor_files.entries import EditorFile, report
from boxd.cli.editor_files.grants import Grants, find_grants, find_grants_for_entry
from boxd.cli.editor_files.labels import Labels
from boxd.cli.editor_files.run_command import run_words
from boxd.cli.mcp_client import list_all, with_client
from boxd.client import BoxError
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.document import ConfigEntry
from boxd.editors.entry import Reading, SkippedError, flat_fields, read_entry
from boxd.editors.rewrite import Edit, wrap_entry
from boxd.editors.sandbox_rules import is_sandbox_on
from boxd.editors.variables import UnresolvedError, Variables
from boxd.errors import InvalidSpecError
from boxd.model.raw import unescape

# An entry's `env` is that of `boxd run` too. Outside the sandbox, these would load code or pick another daemon.
_STEERING_PREFIXES = ("LD_", "BOXD_", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "GCONV_PATH", "OPENSSL_")
# How much of a trial's stderr is searched for a hint that it has shown already.
_REMEMBERED_LINES = 100


@dataclass(frozen=True)
class Wrapper:
    """How one entry is to be wrapped."""

    entry: ConfigEntry
    label: str
    grants: Grants
    notes: list[str]
    edits: list[Edit]
    # How the editor will start it.
    argv: list[str]
    env: dict[str, str]
    directory: str | None
    # Why it cannot be tried here, if it cannot.
    why_untested: str | None


def make_variables(file: EditorFile, entry: ConfigEntry, unresolved: list[UnresolvedError]) -> Variables:
    """Return what fills in an entry's variables. Each one that only the editor knows is added to `unresolved`."""
    # The editor already gives the server all that the entry names, so reading it here takes no confirmation.
    return Variables(entry, file.inputs.get, lambda action: True, unresolved.append)


def make_wrapper(
    file: EditorFile, entry: ConfigEntry, name: str, labels: Labels, *, with_extras: bool = True
) -> Wrapper:
    """Return how to wrap an entry, and change nothing. Raises SkippedError for one that needs no new wrapper.

    The extras are its client's folder and the software that it seems to need, without which it may well start.
    """
    unresolved: list[UnresolvedError] = []
    reading = read_entry(make_variables(file, entry, unresolved))
    if reading.switches.is_denied_by_command:
        raise SkippedError("deniedMcpServers names its command, so a new command would switch it on.", "")

    # These are taken before the spec's paths are made absolute, since the entry keeps its own command and `env`.
    command = [reading.spec.get("command", ""), *map(unescape, reading.spec["args"])]
    env = {key: unescape(value) for key, value in reading.spec["env"].items()}
    check_env(env)
    if "HOME" in (flat_fields(entry).get("env") or ()) and "--home" not in run_words():
        reading.notes.append(
            "Its HOME also decides which daemon it uses. Remove HOME from its `env` unless it is yours."
        )

    spec = spec_with_absolute_paths(reading)
    label = labels.choose(name, entry)
    if with_extras:
        grants = find_grants_for_entry(label, spec, reading, file.lookups)
    else:
        grants = find_grants(label, spec, reading.rules).without_software()
    if grants.proposal.obstacle:
        raise InvalidSpecError(grants.proposal.obstacle, "Name a directory of its own, and wrap it again.")

    words = [*run_words(env), "--name", label, *_own_options(reading, env, grants), *grants.options(), "--"]
    notes = grants.proposal.notes + reading.notes
    if is_sandbox_on(entry):
        notes.append("boxd's sandbox takes the place of VS Code's, so VS Code will ask before it runs a tool.")
    return Wrapper(
        entry=entry,
        label=label,
        grants=grants,
        notes=notes,
        edits=wrap_entry(file.document.text, entry, words),
        argv=words + command,
        env=env,
        directory=reading.directory,
        why_untested=_why_untested(grants, unresolved),
    )


def try_wrapper(wrapper: Wrapper, file: Path) -> bool:
    """Start a wrapped entry as its editor will, and report on it. Return False if it failed.

    This also installs the server, so that the editor need not wait for that.
    """
    from mcp import StdioServerParameters, stdio_client

    if wrapper.why_untested:
        report(wrapper.entry, f"wrapped, and not tested. {wrapper.why_untested}")
        return True

    daemon_variables = {name: os.environ[name] for name in ("BOXD_URL", "BOXD_TOKEN") if name in os.environ}
    directory = wrapper.directory if wrapper.directory and os.path.isdir(wrapper.directory) else "/"
    command, *args = wrapper.argv
    server = StdioServerParameters(command=command, args=args, env=daemon_variables | wrapper.env, cwd=directory)
    printed: deque[str] = deque(maxlen=_REMEMBERED_LINES)
    try:
        with output.child_stderr(printed) as stderr:
            tools = with_client(
                wrapper.label, lambda: stdio_client(server, stderr), lambda client: list_all(client, "tools")
            )
    except BoxError as error:
        undo = shlex.join(["boxd", "unwrap", str(file), "--only", wrapper.entry.name])
        what_next = f"Its options stand before `--` in the file. `{undo}` takes it out of the sandbox again."
        hint = fixes.hint_for_exception(error)
        if hint in "".join(printed):  # `boxd run` has printed it already.
            hint = ""
        report(wrapper.entry, f"wrapped, but it does not work. {error.message}", hint, what_next)
        return False

    report(wrapper.entry, f"works. Tools: {len(tools)}")
    return True


def check_env(env: dict[str, str]) -> None:
    """Raise if an entry has a variable that would steer `boxd run` itself."""
    for name in env:
        if name.startswith(_STEERING_PREFIXES):
            raise InvalidSpecError(
                f"env.{name} would also act on boxd itself, outside the sandbox.",
                "Take it out, wrap the entry, and add it to the new arguments as --env NAME=VALUE.",
            )


def _own_options(reading: Reading, env: dict[str, str], grants: Grants) -> list[str]:
    """Return the options for what the entry says itself, as opposed to what it is granted."""
    spec = grants.spec
    options = []
    for name in env:
        options += ["--env", name]
    if reading.has_cwd and "cwd" in spec:
        options += ["--cwd", spec["cwd"]]
    for mount in spec["box"].get("mounts", ()):
        options += ["--mount", str(mount)]

    denies_network = grants.proposal.should_deny_network or spec["box"].get("network") == "deny"
    if grants.proposal.is_offline and denies_network:
        options += ["--network", "deny"]
    return options


def _why_untested(grants: Grants, unresolved: list[UnresolvedError]) -> str | None:
    if not grants.spec.get("enabled", True):
        return "It is disabled."
    if unresolved:
        return f"{unresolved[0].message} If that is a path, it has no mount yet. {unresolved[0].hint}"
    return None
