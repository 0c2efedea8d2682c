"""Works out what a sandbox runs for a plan: its trees, its argv, its variables and its working directory."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from boxd.backends import Image, Launch, Layer, Tree, VolumeLoan
from boxd.errors import InvalidSpecError
from boxd.model.bundle import HOME_PATH
from boxd.model.hints import DataFile
from boxd.policy.paths import is_within
from boxd.policy.plan import Plan, Project
from boxd.policy.project import relative_to
from boxd.provision.environments import Environment, project_path
from boxd.provision.install.context import Layout
from boxd.provision.install.setup_home import fill_home_first
from boxd.provision.late_installs import installer_variables

# What may stand on each side of a path inside an argument or a variable, as in "--db=/a/b" or "/a:/b".
_BEFORE_A_PATH = r"(?:^|(?<=[\s=:,;\"'])|(?<=file://))"
_AFTER_A_PATH = r"(?=$|[\s/:,;\"'])"


def make_launch(plan: Plan, image: Image, environment: Environment | None, staged: Sequence[Layer]) -> Launch:
    """Return the launch of a plan's server. `staged` is the copy of its project, and is empty if there is none."""
    project_root = project_path(plan.project, environment.id if environment else None)
    trees = list(image.trees)
    installed_programs = []
    if environment:
        trees.append(environment.tree)
        installed_programs += program_directories(environment.layout, environment.tree.target, project_root)
    if staged:
        additions = [environment.additions()] if environment else []
        trees.append(Tree(project_root, (*staged, *additions)))
    if environment and plan.project and plan.project.live:
        node_modules = _node_modules_for_a_live_project(plan.project, environment)
        if node_modules:
            trees.append(node_modules)
            installed_programs.append(f"{node_modules.target}/.bin")

    rewrite_paths = path_rewriter(plan, project_root)
    env = {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1", **_time_zone(), **_safe_directories(plan)}
    env |= installer_variables(plan.session)
    env |= image.env
    env |= {name: rewrite_paths(value) for name, value in plan.env.items()}
    search_path = [*installed_programs, env.get("PATH"), image.path]
    env["PATH"] = ":".join(part for part in search_path if part)

    argv = _argv(plan, image, environment, project_root, rewrite_paths)
    if environment and environment.layout.fills_home:
        argv = fill_home_first(argv, environment.tree.target)
    return Launch(argv, env, _working_directory(plan, image, project_root), tuple(trees))


def program_directories(layout: Layout, environment_root: str, project_root: str) -> list[str]:
    """Return the directories of the programs that an install has made, for the start of PATH."""
    in_the_environment = [f"{environment_root}/{path}" for path in layout.environment_bins]
    in_the_project = [f"{project_root}/{path}" for path in layout.project_bins]
    return in_the_environment + in_the_project


def with_kept_home(launch: Launch, home: VolumeLoan, data: DataFile | None) -> Launch:
    """Return the same launch with a kept HOME. The server is told to keep its `data` there, if it has such a file."""
    env = dict(launch.env)
    if data:
        env[data.variable] = posixpath.join(home.path, env.get(data.variable) or data.file)
    return replace(launch, env=env, home=home.path, volume=home)


def with_home_of_bundle(launch: Launch, plan: Plan) -> Launch:
    """Return the launch with the real HOME where a bundle's spec names it. Without a kept one, /tmp stands for it."""
    if not (plan.project and plan.project.bundle):
        return launch
    pattern = re.compile(f"{HOME_PATH}{_AFTER_A_PATH}")

    def rewrite(text: str) -> str:
        return pattern.sub(launch.home or "/tmp", text)

    env = {name: rewrite(value) for name, value in launch.env.items()}
    return replace(launch, argv=tuple(map(rewrite, launch.argv)), env=env)


def _argv(
    plan: Plan, image: Image, environment: Environment | None, project_root: str, rewrite_paths: Callable[[str], str]
) -> tuple[str, ...]:
    """Return the command line, with the paths and the program's name that hold inside the sandbox."""
    if plan.entrypoint:
        return plan.entrypoint, *plan.args
    if plan.entrypoint is not None:
        # An empty entry point removes the image's, so the arguments are the whole command.
        if not plan.args:
            raise InvalidSpecError("args: with an empty --entrypoint there is nothing to run.", "Add a command.")
        return plan.args

    if plan.command is None:
        if not (image.entrypoint or image.default_args or plan.args):
            raise InvalidSpecError(f"command: the image {image.name} has no entry point.", "Give a command.")
        args = [rewrite_paths(arg) for arg in plan.args] or image.default_args
        return *image.entrypoint, *args

    argv = [rewrite_paths(word) for word in plan.command.argv]
    if plan.project and plan.project.script and plan.command.script_index is not None:
        argv[plan.command.script_index] = f"{project_root}/{plan.project.script}{plan.command.script_object}"
    if environment and environment.layout.program:
        argv[0] = environment.layout.program
        if environment.layout.script:
            argv.insert(1, f"{project_root}/{environment.layout.script}")
    if not environment and argv[0] == "python3" and plan.python_release:
        argv[0] = f"python{plan.python_release}"
    return tuple(argv)


def _working_directory(plan: Plan, image: Image, project_root: str) -> str | None:
    """Return where the server starts. A directory of the project moves to the copy, except a mounted subfolder."""
    if not plan.cwd:
        return image.workdir
    in_the_project = relative_to(plan.project.source, plan.cwd) if plan.project else None
    if not in_the_project:
        return plan.cwd

    is_in_a_mount = any(is_within(plan.cwd, mount.target) for mount in plan.session.mounts)
    if is_in_a_mount and in_the_project != ".":
        return plan.cwd
    return posixpath.normpath(f"{project_root}/{in_the_project}")


def path_rewriter(plan: Plan, project_root: str) -> Callable[[str], str]:
    """Return a function that points the project's paths in a text at the sandbox's copy. Paths in a mount stay."""
    if plan.project is None:
        return lambda text: text
    moves = dict.fromkeys((plan.project.source.written, plan.project.source.resolved), project_root)
    moves |= {mount.target: mount.target for mount in plan.session.mounts}
    longest_first = "|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
    # The path of a bundle means nothing else, so it moves wherever it stands, as in "sqlite:////boxd/bundle/a.db".
    before = "" if plan.project.bundle else _BEFORE_A_PATH
    pattern = re.compile(f"{before}(?:{longest_first}){_AFTER_A_PATH}")
    return lambda text: pattern.sub(lambda found: moves[found[0]], text)


def _node_modules_for_a_live_project(project: Project, environment: Environment) -> Tree | None:
    """Return the tree that gives a live project its Node packages, or None if it is to use its own.

    Node looks in every directory above a script, so the packages can stand at the root, outside the user's files. That
    does not work for links into the project, or for several directories of packages.
    """
    folders = environment.layout.node_modules
    if len(folders) == 1 and not environment.layout.linked_node_modules:
        return Tree("/node_modules", (environment.additions(folders[0]),))

    for folder in folders:
        if not os.path.isdir(os.path.join(project.source.resolved, folder)):
            raise InvalidSpecError(
                f"box.host_path_mode: with rw, a project that has local packages needs its own {folder}.",
                f"Run `npm install` in {project.source.written}, or use ro.",
                phase="stage",
            )
    return None


def _time_zone() -> dict[str, str]:
    """Return the variable that gives a sandbox the daemon's time zone, if that has a name."""
    zone = os.environ.get("TZ", "").removeprefix(":")
    if not zone or zone.startswith("/"):
        _, _, zone = os.path.realpath(zone or "/etc/localtime").partition("/zoneinfo/")
    return {"TZ": zone} if zone else {}


def _safe_directories(plan: Plan) -> dict[str, str]:
    """Return the variables that make git trust the repositories in the mounts.

    git refuses a repository that another user owns, which is so when an access control list lets the sandbox in.
    """
    paths = []
    for mount in plan.session.mounts:
        paths += [mount.target, f"{mount.target}/*"]

    env = {"GIT_CONFIG_COUNT": str(len(paths))} if paths else {}
    for index, path in enumerate(paths):
        env[f"GIT_CONFIG_KEY_{index}"] = "safe.directory"
        env[f"GIT_CONFIG_VALUE_{index}"] = path
    return env
