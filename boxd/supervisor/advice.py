"""Puts into words why a server ended, or why it could not write, and what to change."""

import posixpath
import re
import signal

from boxd import backends
from boxd.diagnostics import AddMount, BoxKey, Fix, Notice, NoticeCode, RaiseLimit, SetOption
from boxd.errors import BoxdError, OutOfMemoryError, ProcessExitedError
from boxd.policy.plan import Plan
from boxd.supervisor.preparer import Prepared
from boxd.telemetry.progress import ProgressReporter

_REFUSED_WRITE = re.compile(r"EROFS|Read-only file system|readonly database|(?:EACCES|Permission denied).{0,40}/boxd/")
_QUOTED_PATH = re.compile(r"""['"`‘](/[^'"`’\\]+|[\w.][\w./ -]*\.\w+)\\?['"`’]""")  # noqa: RUF001


def explain_refused_write(text: str, plan: Plan) -> Notice | None:
    """If `text` tells of a write that the sandbox refused, what would let the server keep its data."""
    if not (found := _REFUSED_WRITE.search(text)):
        return None
    quoted = _QUOTED_PATH.search(text, found.start())
    path = quoted[1] if quoted else ""
    if path.startswith(f"{backends.TREES}/env-"):
        return Notice(
            NoticeCode.WRITE_REFUSED,
            "The server tried to write beside its own code, which is read-only. "
            "Point it at a mount, with the option or the variable that it has for its data.",
            (AddMount(None, writable=True),),
        )
    if plan.project and (path.startswith(f"{backends.TREES}/project-") or not path.startswith("/")):
        return Notice(
            NoticeCode.WRITE_REFUSED,
            "The server tried to write in its project, of which it has a read-only copy.",
            (
                SetOption(BoxKey.HOST_PATH_MODE, "rw", purpose=f"To give it {plan.project.source.written} itself"),
                AddMount(None, writable=True, purpose="If you can point it at another directory"),
            ),
        )
    # A server that makes the directories above its file fails at the first of them, which is not the one to mount.
    arguments = (word.rpartition("=")[2] for word in (plan.command.argv[1:] if plan.command else plan.args))
    path = next((argument for argument in arguments if path and argument.startswith(f"{path}/")), path)
    directory = posixpath.dirname(path).rstrip("/")
    return Notice(
        NoticeCode.WRITE_REFUSED,
        f"The server tried to write {path or 'a file'}, outside its writable mounts.",
        (AddMount(directory if directory.count("/") > 1 else None, writable=True),),
    )


def explain_exit(
    who: str, ending: backends.Exit, plan: Plan, prepared: Prepared, progress: ProgressReporter
) -> BoxdError:
    limits, phase, program = plan.session.limits, progress.phase, prepared.launch.argv[0]
    if ending.status is None:
        return ProcessExitedError(f"The {who}'s session went away.", "Connect again for a new one.", phase=phase)
    if ending.hit_memory_limit and ending.status == 128 + signal.SIGKILL:
        return OutOfMemoryError(
            f"The {who} was killed at the session's memory_mb limit ({limits.memory_mb} MB).",
            fixes=_fixes_for_a_limit(BoxKey.MEMORY_MB, limits.memory_mb, plan),
            phase=phase,
        )
    message = f"The {who} exited with status {ending.status}."
    advice = "Its log has what it printed last."
    fixes: tuple[Fix, ...] = ()
    if ending.hit_pids_limit:
        message += f" Its session had reached pids_limit ({limits.pids_limit})."
        advice = ""
        fixes = _fixes_for_a_limit(BoxKey.PIDS_LIMIT, limits.pids_limit, plan)
    elif ending.hit_memory_limit:
        message += f" A process of its session was killed at memory_mb ({limits.memory_mb} MB)."
        advice = ""
        fixes = _fixes_for_a_limit(BoxKey.MEMORY_MB, limits.memory_mb, plan)
    elif ending.status == 127 and phase == "start":
        lacking = "program that the shell was to run" if program == "sh" else f"`{program}`"
        advice = f"The sandbox seems to have no {lacking}. Check the command."
        fixes = prepared.image.remedies
    elif refused := explain_refused_write(progress.recent_output(), plan):
        advice = refused.message
        fixes = refused.fixes
    elif phase == "start":
        printed = progress.recent_output()
        if re.search("ImportError|ModuleNotFound|AttributeError|MODULE_NOT_FOUND", printed) and prepared.installed:
            fixes = (
                SetOption(BoxKey.CONSTRAINTS, purpose="If a newer dependency broke it"),
                SetOption(BoxKey.EXCLUDE_NEWER, purpose="To hold all of them back"),
            )
        elif re.search("ModuleNotFound|MODULE_NOT_FOUND", printed):
            advice += " Nothing was installed: no requirements.txt, pyproject.toml or package.json asks for it."
        else:
            advice += " It sees no host path but its project and its mounts, which it must name in full"
            advice += "." if plan.session.network else ", and reaches only the hosts that it was given."
    return ProcessExitedError(message, advice, fixes=fixes, phase=phase)


def _fixes_for_a_limit(key: BoxKey, current: int, plan: Plan) -> tuple[Fix, ...]:
    if plan.session.private:
        return (RaiseLimit(key, current),)
    set_apart = SetOption(BoxKey.SESSION, "private", purpose="To keep its neighbours from counting against the limit")
    return (RaiseLimit(key, current), set_apart)
