"""Works out what an entry of a client's file needs that it would be denied, by planning it here."""

import contextlib
import os
import shlex
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from boxd.cli.commands.daemon import config_file
from boxd.cli.connection import ask
from boxd.commandline.absolute_paths import written_mounts
from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.editors.sandbox_rules import SandboxRules
from boxd.errors import BoxdError, OutsideRootsError
from boxd.model.config import Config, read_config
from boxd.model.home import Home
from boxd.model.hosts import parse_rule
from boxd.model.raw import escape
from boxd.model.server import parse_spec
from boxd.policy.editor_rules import check_plan, reaches_too_much
from boxd.policy.needs import NeededPath, Needs, find_needs, reaches
from boxd.policy.paths import PathPolicy, directory_of, resolve, within
from boxd.policy.plan import Abilities, Plan
from boxd.policy.planner import make_plan


@dataclass
class Proposal:
    """What an entry should be granted, and how to grant it."""

    # Each grant, in words.
    lines: list[str] = field(default_factory=list)
    # What the entry has without any grant.
    given: list[str] = field(default_factory=list)
    # All that it can write, once it has the grants.
    writable: list[str] = field(default_factory=list)
    # Why it cannot do its job under any grant.
    obstacle: str | None = None
    # What no grant can mend, and what else a user should know.
    notes: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)
    roots: list[str] = field(default_factory=list)
    # For `boxd run` and `boxd edit`.
    options: list[str] = field(default_factory=list)
    # Whether it should be given `deny`, so that what it asks for is logged. The grants may add hosts to that.
    is_denied: bool = False
    # Whether it reaches no host even with the grants.
    is_offline: bool = False

    def command(self, name: str) -> str:
        steps = [["mkdir", "-p", path] for path in self.directories] + [["boxd", "allow", root] for root in self.roots]
        return " && ".join(map(shlex.join, [*steps, ["boxd", "edit", name, *self.options]]))


class Proposer:
    """Plans entries under this machine's policy, and under the rules of their own file."""

    def __init__(self) -> None:
        self._abilities = Abilities(**ask("GET", "/v1/daemon")["backend"]["abilities"])
        self._own_files = Home.find().own_files
        self._config = Config()
        with contextlib.suppress(BoxdError):  # Another machine's policy, or another user's, is for the daemon to apply.
            self._config = read_config(config_file(), required=False)

    def propose(self, name: str, spec: dict[str, Any], rules: SandboxRules) -> Proposal:
        """Raises where the policy refuses the spec under any root. A mount that must be made first leaves the spec."""
        proposal, mounts = Proposal(), dict.fromkeys(self._take_out_new_directories(spec), True)
        plan, needs = self._plan(name, spec, proposal.roots)
        if "network" not in spec["box"] and reaches_too_much(plan, rules):
            spec["box"]["network"] = "deny"
            plan, needs = self._plan(name, spec, proposal.roots)
        check_plan(plan, rules)
        if plan.project and proposal.roots:
            proposal.lines.append(f"read its project, {plan.project.source.written}")
        for mount in plan.session.mounts:
            is_new = any(within(mount.source.resolved, root) for root in proposal.roots)
            (proposal.lines if is_new else proposal.given).append(
                f"{'write' if mount.writable else 'read'} {mount.source.written}"
            )
            proposal.writable += [mount.source.resolved] * mount.writable
        proposal.given += ["use the network"] * plan.session.network
        proposal.given += [f"reach {rule}" for rule in plan.session.hosts or ()]

        env: dict[str, str] = {}
        for each in needs.paths:
            if each.protection:
                proposal.notes.append(f"It is never given {each.source}: {each.protection}.")
                if needs.hint.writes:
                    proposal.obstacle = proposal.notes[-1]
            elif each.is_missing:
                proposal.notes.append(f"{each.path} does not exist, so it is not given.")
            else:
                _add_within_rules(each, rules, mounts, proposal)
        if data := needs.data_beside_code:
            folder = data_directory() / name
            rules.check_path(str(folder), writable=True)
            mounts[str(folder)], env[data.variable] = True, str(folder / data.file)
            proposal.notes.append(f"What it stored beside its own code so far is not moved to {folder / data.file}.")
        self._add_mounts(proposal, mounts, plan)
        if needs.hint.git_identity:
            env |= {key: value for key, value in _git_identity(next(iter(mounts), "/")).items() if key not in plan.env}
            proposal.lines += [f"commit as {env['GIT_AUTHOR_NAME']}"] if "GIT_AUTHOR_NAME" in env else []
            if not mounts and not plan.session.mounts:
                proposal.notes.append("It sees no repository until you add --mount DIR:rw.")
        proposal.options += [word for key, value in env.items() for word in ("--env", f"{key}={escape(value)}")]
        # An entry that lists its hosts has said all that it may reach.
        listed = {str(rule): "its entry lists it" for rule in rules.granted_hosts if not reaches(plan, str(rule))}
        self._add_hosts(proposal, listed if rules.granted_hosts else needs.hosts, spec, plan, rules)
        if proposal.is_offline and needs.credential:
            proposal.notes.append(f"env.{needs.credential} seems to be the key to a service, whose host is not known.")
        proposal.notes += filter(None, [needs.hint.note])
        return proposal

    def check(self, name: str, spec: dict[str, Any], rules: SandboxRules) -> None:
        """Raises if the spec, as it is, would be given what the rules deny."""
        plan, _ = self._plan(name, spec, [])
        check_plan(plan, rules)

    def _take_out_new_directories(self, spec: dict[str, Any]) -> list[str]:
        paths = PathPolicy([], self._own_files)
        wanted = [path for path, mode in written_mounts(spec) if mode == "rw" and path.startswith("/")]
        new = [
            path for path in wanted if not os.path.lexists(path) and not paths.protection(resolve(path), writable=True)
        ]
        for path in new:
            spec["box"]["mounts"].remove(f"{path}:rw")
        return new

    def _plan(self, name: str, spec: dict[str, Any], new_roots: list[str]) -> tuple[Plan, Needs]:
        """Adds to `new_roots` those that the spec cannot do without."""
        while True:
            roots = [*self._config.allowed_mount_roots, *new_roots]
            try:
                config = self._config.model_copy(update={"allowed_mount_roots": roots})
                plan = make_plan(name, parse_spec(spec), config, self._own_files, self._abilities)
                return plan, find_needs(plan, PathPolicy(roots, self._own_files))
            except OutsideRootsError as error:
                if error.directory in roots:
                    raise
                new_roots.append(error.directory)

    def _add_hosts(
        self, proposal: Proposal, wanted: dict[str, str], spec: dict[str, Any], plan: Plan, rules: SandboxRules
    ) -> None:
        had, words = list(map(str, plan.session.hosts or ())), [spec.get("command") or "", *spec["args"]]
        chosen = spec["box"].get("network", is_docker(words) and read_docker_run(words).box.get("network"))
        proposal.is_denied = not chosen and plan.session.network_setting in ("off", "deny")
        granted: list[str] = []
        for entry, why in wanted.items():
            if not rules.may_reach(parse_rule(entry)):
                host = "any public host" if entry == "*" else entry
                proposal.notes.append(f"It seems to need {host}, which its `sandbox` rules do not allow.")
                continue
            try:
                asking = spec | {"box": spec["box"] | {"network": [*had, *granted, entry]}}
                self._plan(plan.name, asking, list(proposal.roots))
            except BoxdError as error:
                proposal.notes.append(f"It seems to need {entry}, and cannot have that. {error.message}")
            else:
                granted.append(entry)
                proposal.lines.append(f"reach {'any public host' if entry == '*' else entry} ({why})")
        proposal.options += [word for entry in (had + granted if granted else ()) for word in ("--network", entry)]
        proposal.is_offline = not (plan.session.network or had or granted)

    def _add_mounts(self, proposal: Proposal, mounts: dict[str, bool], plan: Plan) -> None:
        for source, writable in mounts.items():
            if any(other != source and within(source, other) and wider >= writable for other, wider in mounts.items()):
                continue
            proposal.lines.append(f"{'write' if writable else 'read'} {source}")
            proposal.options += ["--mount", source + ":rw" * writable]
            proposal.writable += [resolve(source)] * writable
            proposal.directories += [] if os.path.exists(source) else [source]
            if not PathPolicy([*self._config.allowed_mount_roots, *proposal.roots], []).under_a_root(resolve(source)):
                proposal.roots.append(directory_of(source))
        project = plan.project.source.written if plan.project else None
        if project and any(within(project, source) for source, writable in mounts.items() if writable):
            proposal.options += ["--host-path", project]  # One that the server can write is never inferred.


def data_directory() -> Path:
    """Where the servers that `wrap` finds a place for keep their data."""
    named = os.environ.get("BOXD_HOME")
    return Path(named).absolute() / "data" if named else platformdirs.user_data_path("boxd")


def _add_within_rules(wanted: NeededPath, rules: SandboxRules, mounts: dict[str, bool], proposal: Proposal) -> None:
    """Adds to `mounts` as much of a guessed path as the rules allow."""
    denied = rules.denied_path(wanted.source, writable=False)
    if denied:
        proposal.notes.append(f"It is not given {wanted.source}, since its `sandbox` rules deny {denied}.")
        depth_of_denied = resolve(denied.removesuffix("/**")).count("/")
        if depth_of_denied > resolve(wanted.source).count("/"):
            # The editor's sandbox gives it the rest of that folder, so it does a job there that it could not do here.
            proposal.obstacle = proposal.notes[-1]
        return
    writable = wanted.writable and rules.may_write(wanted.source)
    if wanted.writable and not writable:
        proposal.notes.append(f"Its `sandbox` rules do not let it write all of {wanted.source}, so it writes none.")
    if writable or os.path.exists(wanted.source):
        mounts[wanted.source] = writable or mounts.get(wanted.source, False)


def _git_identity(repository: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in ("name", "email"):
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            value = subprocess.check_output(
                ["git", "config", f"user.{key}"], cwd=repository if os.path.isdir(repository) else "/"
            )
            found |= {f"GIT_{role}_{key.upper()}": os.fsdecode(value).strip() for role in ("AUTHOR", "COMMITTER")}
    return found
