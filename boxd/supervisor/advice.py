"""Puts into words why a server ended, or what it lacks in its sandbox, and what to change."""

import os
import posixpath
import re
from dataclasses import dataclass, replace

from boxd.backends import TREES, Exit, ExitReason, LimitsHit
from boxd.diagnostics import AddMount, AddPort, BoxKey, Fix, Notice, NoticeCode, RaiseLimit, SetOption
from boxd.errors import BoxdError, MountNotAllowedError, OutOfMemoryError, ProcessExitedError
from boxd.policy.advising import mount_for_a_write
from boxd.policy.paths import is_within, resolve
from boxd.policy.plan import Plan
from boxd.provision.install.setup_home import servers_own_command
from boxd.provision.late_installs import USE_A_SETUP, explain_late_install
from boxd.provision.provisioner import Provisioned
from boxd.supervisor.missing_software import explain_missing_software, fixes_for_a_missing_command
from boxd.telemetry.progress import ProgressReporter
from boxd.telemetry.symptoms import diagnose_exit

_REFUSED_WRITE = re.compile(r"EROFS|Read-only file system|readonly database|(?:EACCES|Permission denied).{0,40}/boxd/")
_QUOTED_PATH = re.compile(r"""['"`‘](/[^'"`’\\]+|[\w.][\w./ -]*\.\w+|[\w.][\w.-]*/[\w./-]+)\\?['"`’]""")  # noqa: RUF001
# These are the words of Python's webbrowser, of Node, and of Go and Python when they run the program themselves.
_NO_BROWSER_TO_OPEN = re.compile(
    r"could not locate runnable browser|xdg-open ENOENT|xdg-open.{0,30}not found|: 'xdg-open'"
)
_BROKEN_IMPORT = re.compile("ImportError|ModuleNotFound|AttributeError|MODULE_NOT_FOUND")
_MISSING_MODULE = re.compile("ModuleNotFound|MODULE_NOT_FOUND")
_COMMAND_NOT_FOUND = 127
_SEE_THE_LOG = "Its log has what it printed last."


@dataclass(frozen=True)
class _Advice:
    """What to tell someone whose server has exited."""

    text: str
    fixes: tuple[Fix, ...] = ()


def explain_complaint(text: str, plan: Plan) -> Notice | None:
    """If what a server said tells of something that its sandbox lacks or refuses, return how to mend that."""
    return (
        explain_refused_write(text, plan)
        or _explain_failure_to_open_a_page(text, plan)
        or explain_missing_software(text, plan)
        or explain_late_install(text)
    )


def _explain_failure_to_open_a_page(text: str, plan: Plan) -> Notice | None:
    if plan.session.ports or not _NO_BROWSER_TO_OPEN.search(text):
        return None
    return Notice(
        NoticeCode.NEEDS_PORT,
        "The server tried to open a page in your browser, as for a login. boxd shows the address if it has a port.",
        (AddPort(purpose="With the port of its callback, or with any if you do not know that"),),
    )


def explain_refused_write(text: str, plan: Plan) -> Notice | None:
    """If `text` tells of a write that the sandbox refused, return what would let the server keep its data."""
    refused = _REFUSED_WRITE.search(text)
    if not refused:
        return None
    quoted = _QUOTED_PATH.search(text, refused.start())
    path = quoted[1] if quoted else ""

    is_in_the_project = path.startswith(f"{TREES}/project-") or not path.startswith("/")
    if path.startswith(f"{TREES}/env-") or (plan.project and plan.project.bundle and is_in_the_project):
        return Notice(
            NoticeCode.WRITE_REFUSED,
            "The server tried to write beside its own code, which is read-only. "
            "Point it at a mount, with the option or the variable that it has for its data.",
            (AddMount(None, writable=True), replace(USE_A_SETUP, purpose="If it installs or downloads there")),
        )
    if plan.project and is_in_the_project:
        return Notice(
            NoticeCode.WRITE_REFUSED,
            "The server tried to write in its project, of which it has a read-only copy.",
            _fixes_for_a_write_in_the_project(path, plan.project.source.written, plan.cwd),
        )

    path = _argument_below(path, plan) or path
    directory = posixpath.dirname(path).rstrip("/")
    is_narrow_enough = directory.count("/") > 1
    return Notice(
        NoticeCode.WRITE_REFUSED,
        f"The server tried to write {path or 'a file'}, outside its writable mounts.",
        (mount_for_a_write(directory, plan) if is_narrow_enough else AddMount(None, writable=True),),
    )


def explain_limit_reached(limits_hit: LimitsHit, plan: Plan) -> Notice | None:
    """If a process has run into its limits, return which, and how to raise them. It may have outlived them."""
    limits = plan.session.limits
    # The commands of a shell share their limits, so another of them may have been the cause.
    who = "Its shell" if plan.session.kept_for else "It"
    sentences = []
    fixes = []
    if limits_hit.pids:
        sentences.append(f"{who} had reached pids_limit ({limits.pids_limit}).")
        fixes.append(RaiseLimit(BoxKey.PIDS_LIMIT, limits.pids_limit))
    if limits_hit.memory:
        sentences.append(f"{who} had reached memory_mb ({limits.memory_mb} MB), and one of its processes was killed.")
        fixes.append(RaiseLimit(BoxKey.MEMORY_MB, limits.memory_mb))
    return Notice(NoticeCode.LIMIT_REACHED, " ".join(sentences), tuple(fixes)) if sentences else None


def with_limit_reached(error: BoxdError, limit_reached: Notice) -> BoxdError:
    """Return an error that also names a limit, for a server that outlived the limit and then did not answer."""
    return error.worded(
        f"{error.message} {limit_reached.message}",
        error.advice,
        fixes=(*limit_reached.fixes, *error.fixes),
        phase=error.phase,
        log=error.log,
    )


def explain_exit(who: str, ending: Exit, plan: Plan, provisioned: Provisioned, progress: ProgressReporter) -> BoxdError:
    """Return the error for a process that ended by itself. `who` is the word for it: "server" or "command"."""
    limits = plan.session.limits
    phase = progress.phase
    if ending.status is None:
        message = f"The {who}'s session went away."
        if ending.cause:
            message += f" {ending.cause}"
        return ProcessExitedError(message, "Connect again for a new one.", phase=phase)
    if ending.reason is ExitReason.OUT_OF_MEMORY:
        whose = "the session's" if plan.session.kept_for else "its"
        return OutOfMemoryError(
            f"The {who} was killed at {whose} memory_mb limit ({limits.memory_mb} MB).",
            "What it starts counts too, and so do its files in /tmp and /dev/shm.",
            fixes=[RaiseLimit(BoxKey.MEMORY_MB, limits.memory_mb)],
            phase=phase,
        )

    message = f"The {who} exited with status {ending.status}."
    limit_reached = explain_limit_reached(ending.limits_hit, plan)
    if limit_reached:
        message += f" {limit_reached.message}"
        # It may have outlived the limit, and then have died of something that its last words tell.
        complaint = explain_complaint(progress.recent_output(), plan)
        advice = _Advice(_SEE_THE_LOG, limit_reached.fixes)
        if complaint:
            advice = _Advice(complaint.message, (*complaint.fixes, *limit_reached.fixes))
    elif ending.status == _COMMAND_NOT_FOUND and phase == "start":
        advice = _advise_on_a_missing_program(progress.recent_output(), plan, provisioned)
    else:
        advice = _advise_from_the_output(progress, plan, provisioned)
    return ProcessExitedError(message, advice.text, fixes=advice.fixes, phase=phase)


def _fixes_for_a_write_in_the_project(path: str, project: str, cwd: str | None) -> tuple[Fix, ...]:
    """Return the ways to let the server write `path`. If the path tells which directory to mount, that comes first."""
    whole_project = SetOption(BoxKey.HOST_PATH_MODE, "rw", purpose=f"To give it {project} itself")
    if path.startswith(f"{TREES}/"):
        _, _, below_the_copy = path.removeprefix(f"{TREES}/").partition("/")
        on_host = posixpath.join(project, below_the_copy)
    else:
        on_host = posixpath.join(cwd or project, path)

    # The server chose the path, so no mount is proposed that leads out of the project, or through a link.
    directory = posixpath.normpath(posixpath.dirname(on_host))
    if path and _is_a_real_subdirectory(directory, project):
        return (AddMount(directory, writable=True, purpose="To let it write in that directory alone"), whole_project)
    return (whole_project, AddMount(None, writable=True, purpose="If you can point it at another directory"))


def _is_a_real_subdirectory(directory: str, project: str) -> bool:
    """Tell whether a directory lies below the project, with no link on the way down to it."""
    if directory == project or not is_within(directory, project) or not os.path.isdir(directory):
        return False
    try:
        return resolve(directory) == resolve(project) + directory.removeprefix(project)
    except MountNotAllowedError:  # A link on the way is changing.
        return False


def _argument_below(directory: str, plan: Plan) -> str | None:
    """A server that makes the directories above its file fails at the first of them, which is not the one to mount."""
    for word in plan.command.argv[1:] if plan.command else plan.args:
        value = word.rpartition("=")[2]
        if directory and value.startswith(f"{directory}/"):
            return value
    return None


def _advise_on_a_missing_program(output: str, plan: Plan, provisioned: Provisioned) -> _Advice:
    program = servers_own_command(provisioned.launch.argv)[0]
    lacking = "program that the shell was to run" if program == "sh" else f"`{program}`"
    fixes = (*fixes_for_a_missing_command(program, output, plan), *provisioned.image.remedies)
    return _Advice(f"The sandbox seems to have no {lacking}. Check the command.", fixes)


def _advise_from_the_output(progress: ProgressReporter, plan: Plan, provisioned: Provisioned) -> _Advice:
    output = progress.recent_output()
    complaint = explain_complaint(output, plan)
    if complaint:
        return _Advice(complaint.message, complaint.fixes)
    if progress.phase != "start":
        return _Advice(_SEE_THE_LOG)

    if provisioned.chosen.environment and _BROKEN_IMPORT.search(output):
        hold_one_back = SetOption(BoxKey.CONSTRAINTS, purpose="If a newer dependency broke it")
        hold_all_back = SetOption(BoxKey.EXCLUDE_NEWER, purpose="To hold all of them back")
        return _Advice(_SEE_THE_LOG, (hold_one_back, hold_all_back))
    if _MISSING_MODULE.search(output):
        return _Advice(
            f"{_SEE_THE_LOG} Nothing was installed: no requirements.txt, pyproject.toml or package.json asks for it."
        )

    diagnosis = diagnose_exit(output, plan.env)
    if diagnosis:
        return _Advice(diagnosis.cause, diagnosis.fixes)
    if progress.has_a_refusal:
        # That is the likeliest cause, and general advice would stand between it and its fix.
        return _Advice("")

    reach = "It sees no host path but its project and its mounts, which it must name in full"
    if not plan.session.network:
        reach += ", and reaches only the hosts that it was given"
    return _Advice(f"{_SEE_THE_LOG} {reach}.")
