"""From a plan and its environment to what a sandbox runs: trees, argv, variables and working directory."""

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from boxd.backends import Image, Launch, Tree
from boxd.errors import InvalidSpecError
from boxd.policy.paths import within
from boxd.policy.plan import Plan, Project
from boxd.policy.project import relative_to
from boxd.provision.environments import Environment, project_path
from boxd.provision.staging import Stage

_BEFORE_A_PATH = r"(?:^|(?<=[\s=:,;\"'])|(?<=file://))"
_AFTER_A_PATH = r"(?=$|[\s/:,;\"'])"


def make_launch(plan: Plan, image: Image, environment: Environment | None, stage: Stage | None) -> Launch:
    project = plan.project
    root = project_path(project, environment.id if environment else None)
    trees = [environment.tree] if environment else []
    if stage:
        over = [stage.links(mounted)] if (mounted := _mounts_in_the_project(plan)) else []
        under = [environment.additions] if environment else []
        trees.append(Tree(root, (*over, stage.directory, *under), stage.version))

    env = {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1", **_time_zone(), **_safe_directories(plan)}
    bins = []
    if environment:
        bins = [f"{environment.tree.target}/{folder}" for folder in environment.layout.environment_bins]
        bins += [f"{root}/{folder}" for folder in environment.layout.project_bins]
        if project and project.live:
            modules = _live_node_modules(project, environment)
            trees += modules
            bins += [f"{tree.target}/.bin" for tree in modules]

    staged = _path_rewriter(plan, root)
    env |= {name: staged(value) for name, value in plan.env.items()}
    env["PATH"] = ":".join(filter(None, (*bins, env.get("PATH"), image.path)))
    cwd = plan.cwd or image.workdir
    if project and plan.cwd and (inside := relative_to(project.source, plan.cwd)):
        in_a_mount = inside != "." and any(within(plan.cwd, mount.target) for mount in plan.session.mounts)
        cwd = plan.cwd if in_a_mount else posixpath.normpath(f"{root}/{inside}")
    argv = _argv(plan, image, environment, root, staged)
    return Launch(argv, env, cwd, tuple(trees))


def _argv(
    plan: Plan, image: Image, environment: Environment | None, root: str, staged: Callable[[str], str]
) -> tuple[str, ...]:
    if plan.entrypoint is not None:
        if not plan.entrypoint and not plan.args:
            raise InvalidSpecError("args: with an empty --entrypoint there is nothing to run.", "Add a command.")
        return tuple(filter(None, [plan.entrypoint])) + plan.args
    if plan.command is None:
        if not image.entrypoint and not image.default_args:
            raise InvalidSpecError(f"command: the image {image.name} has no entry point.", "Give a command.")
        return *image.entrypoint, *(map(staged, plan.args) if plan.args else image.default_args)
    argv = list(map(staged, plan.command.argv))
    if plan.project and plan.project.script and plan.command.script_index is not None:
        argv[plan.command.script_index] = f"{root}/{plan.project.script}{plan.command.script_object}"
    if environment and environment.layout.program:
        layout = environment.layout
        argv[:1] = filter(None, (layout.program, layout.script and f"{root}/{layout.script}"))
    if not environment and argv[0] == "python3" and plan.python_release:
        argv[0] = f"python{plan.python_release}"
    return tuple(argv)


def _mounts_in_the_project(plan: Plan) -> dict[str, str]:
    """The places where a staged project should lead to a live mount instead, and those mounts' targets."""
    assert plan.project
    top, found = plan.project.source.resolved, dict[str, str]()
    for mount in sorted(plan.session.mounts, key=lambda mount: mount.source.resolved):
        place = posixpath.relpath(mount.source.resolved, top)
        # Behind a link, a script would not find the dependencies above it.
        has_script = within(plan.project.script or "", place)
        is_inside = within(mount.source.resolved, top) and place != "." and mount.target == mount.source.written
        if is_inside and not has_script and not any(within(place, outer) for outer in found):
            found[place] = mount.target
    return found


def _path_rewriter(plan: Plan, root: str) -> Callable[[str], str]:
    """Points the project's paths in a text at the place where the sandbox has it. Paths in a mount stay."""
    if plan.project is None:
        return lambda text: text
    moves = dict.fromkeys((plan.project.source.written, plan.project.source.resolved), root)
    moves |= {mount.target: mount.target for mount in plan.session.mounts}
    longest_first = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
    pattern = re.compile(f"{_BEFORE_A_PATH}(?:{longest_first}){_AFTER_A_PATH}")
    return lambda text: pattern.sub(lambda found: moves[found[0]], text)


def _live_node_modules(project: Project, environment: Environment) -> list[Tree]:
    """Node looks in every directory above a script, so the modules can stand at the root, outside the user's files."""
    for folder in environment.layout.node_modules:
        installed = environment.additions / folder
        has_local_packages = any(path.is_symlink() for path in (*installed.glob("*"), *installed.glob("@*/*")))
        if not has_local_packages and len(environment.layout.node_modules) == 1:
            return [Tree("/node_modules", (installed,))]
        if not Path(project.source.resolved, folder).is_dir():
            raise InvalidSpecError(
                f"box.host_path_mode: with rw, a project that has local packages needs its own {folder}.",
                f"Run `npm install` in {project.source.written}, or use ro.",
                phase="stage",
            )
    return []


def _time_zone() -> dict[str, str]:
    named = os.environ.get("TZ", "").removeprefix(":")
    zone = (
        named if named and named[0] != "/" else os.path.realpath(named or "/etc/localtime").partition("/zoneinfo/")[2]
    )
    return {"TZ": zone} if zone else {}


def _safe_directories(plan: Plan) -> dict[str, str]:
    """git refuses a repository that another user owns, as one admitted by an access control list is."""
    paths = [path for mount in plan.session.mounts for path in (mount.target, f"{mount.target}/*")]
    env = {"GIT_CONFIG_COUNT": str(len(paths))} if paths else {}
    for index, path in enumerate(paths):
        env |= {f"GIT_CONFIG_KEY_{index}": "safe.directory", f"GIT_CONFIG_VALUE_{index}": path}
    return env
