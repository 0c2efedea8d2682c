"""Reads the command lines of Node, and of the programs that install and start a Node server."""

import itertools
import posixpath
import re
from dataclasses import dataclass

from boxd.commandline.command import Command, find_script, parse_interpreter
from boxd.commandline.launcher_options import read_options

PACKAGE_MANAGERS = ("npm", "pnpm", "yarn")

# These say how npx talks, or where it keeps its downloads.
_NPX_IGNORED_FLAGS = {"-y", "--yes", "--no", "--no-yes", "--no-install", "--ignore-existing", "--bun", "-b"}
_NPX_IGNORED_FLAGS |= {"-q", "--quiet", "-s", "--silent", "--verbose", "-d", "--no-progress", "--no-color"}
_NPX_IGNORED_FLAGS |= {"--prefer-online", "--prefer-offline", "--offline", "--no-cache", "--foreground-scripts"}
_NPX_IGNORED_FLAGS |= {"--no-update-notifier", "--no-fund", "--no-audit", "--no-save", "--no-package-lock"}
_NPX_IGNORED_VALUED = {"--loglevel", "--reporter", "--cache"}
# Install scripts run unless the user's settings restrict them, and a command cannot lift a restriction.
_NPX_IGNORED_FLAGS |= {"--dangerously-allow-all-scripts"}
_NPX_IGNORED_VALUED |= {"--allow-scripts", "--allow-build"}
# These are passed on to `npm install`.
_NPX_INSTALL_FLAGS = {"--ignore-scripts", "--legacy-peer-deps", "--force", "--engine-strict", "--no-optional"}
_NPX_INSTALL_VALUED = {"--registry", "--before", "--min-release-age", "--tag", "--omit", "--include"}
_NPX_INSTALL_VALUED |= {"--allow-git", "--allow-remote", "--fetch-timeout", "--fetch-retries"}
_NPX_OTHER_VALUED = {"--package", "--call", "--prefix"}
_NPX_VALUED = _NPX_IGNORED_VALUED | _NPX_INSTALL_VALUED | _NPX_OTHER_VALUED | {"-p", "-c", "--node-options"}
_NPX_ALIASES = {"-p": "--package", "-c": "--call", "-f": "--force"}
_SCOPE_REGISTRY_OPTION = re.compile(r"--@[\w.-]+:registry")
_SWITCHED_OFF = re.compile(r"--[\w-]+=false")

_ENV_FILE_OPTIONS = ("--env-file", "--env-file-if-exists")
_NODE_INLINE = {"-e", "--eval", "-p", "--print", "--run"}
_NODE_VALUED = {"-r", "--require", "--import", "--loader", "--experimental-loader", "-C", "--conditions"}
_NODE_VALUED |= {*_ENV_FILE_OPTIONS, "--disable-warning", "--redirect-warnings", "--title"}
_NODE_VALUED |= {"--dns-result-order", "--unhandled-rejections", "--max-http-header-size", "--input-type"}
_NODE_VALUED |= {"--inspect-port", "--watch-path", "--openssl-config", "--icu-data-dir", "--localstorage-file"}
# These run a TypeScript file, which may follow options of their own.
_TYPESCRIPT_RUNNERS = ("tsx", "ts-node", "ts-node-esm", "vite-node")
_TYPESCRIPT_RUNNER_VALUED = _NODE_VALUED | {"--tsconfig", "-P", "--project", "-O", "--compiler-options", "--config"}

# The options with which each manager is told the directory to work in, and the packages of a workspace to run in.
_DIRECTORY_OPTIONS = {"npm": ("--prefix", "-C"), "pnpm": ("--dir", "-C", "--prefix"), "yarn": ("--cwd",)}
_MEMBER_OPTIONS = {"npm": ("--workspace", "-w"), "pnpm": ("--filter", "-F"), "yarn": ()}
_RUN_WORDS = ("run", "run-script")


@dataclass(frozen=True)
class ManagerCall:
    """What a command line of npm, pnpm or Yarn says to do."""

    directory: str | None
    # The name or the path of the package of a workspace in which it runs.
    member: str | None
    # The manager's own command, or the name of a script, and all that follows it.
    words: list[str]
    # All of the arguments, except for the option that names `directory`.
    args: list[str]

    @property
    def script_name(self) -> str | None:
        """The script of a package.json that it runs, if the package has one of this name."""
        words = self.words[1:] if self.words and self.words[0] in _RUN_WORDS else self.words
        return words[0] if words else None


def parse_node(args: list[str]) -> Command:
    """Read the arguments of `node`."""
    return parse_interpreter(("node", *args), "node", valued=_NODE_VALUED, inline=_NODE_INLINE)


def parse_npx(args: list[str]) -> Command:
    """Read the arguments of `npx`."""
    option_count = count_npx_options(args)
    given = [word for word in args[:option_count] if not _SWITCHED_OFF.fullmatch(word)]
    scope_registries = {word.partition("=")[0] for word in given if _SCOPE_REGISTRY_OPTION.match(word)}
    # `--call` takes the place of the program.
    has_call = any(word.partition("=")[0] in ("-c", "--call") for word in given)
    options = read_options(
        "npx",
        [*given, *(["sh"] if has_call else args[option_count:])],
        valued=_NPX_IGNORED_VALUED | _NPX_INSTALL_VALUED | _NPX_OTHER_VALUED | scope_registries,
        flags=_NPX_IGNORED_FLAGS | _NPX_INSTALL_FLAGS,
        aliases=_NPX_ALIASES,
    )
    first, *rest = options.rest

    packages = options.values("--package")
    tool = packages[0] if packages else None
    if has_call:
        argv = ("sh", "-c", *options.values("--call")[-1:])
    elif packages:
        argv = (first, *rest)
    else:
        tool = first
        program = npm_name(first).rpartition("/")[2]  # The package's name, without its scope and its version.
        argv = (program, *rest)

    return Command(
        argv,
        "node",
        script_index=_find_runners_script(argv),
        tool=tool,
        guessed=not packages and not has_call,
        packages=packages[1:],
        installer_options=options.words(_NPX_INSTALL_FLAGS | _NPX_INSTALL_VALUED | scope_registries),
        project=options.last_value("--prefix"),
    )


def count_npx_options(args: list[str]) -> int:
    """Return how many of these arguments are options of npx or their values, before the first other word."""
    count = 0
    while count < len(args) and args[count].startswith("-") and args[count] != "--":
        takes_a_value = args[count] in _NPX_VALUED or _SCOPE_REGISTRY_OPTION.fullmatch(args[count])
        count += 2 if takes_a_value else 1
    return min(count, len(args))


def parse_manager(manager: str, args: list[str]) -> Command:
    """Read the arguments of one of the `PACKAGE_MANAGERS`."""
    call = read_manager_call(manager, args)
    if manager == "npm" and call.words[:1] in (["exec"], ["x"]) and not call.member:
        npx_args = list(args)
        npx_args.remove(call.words[0])
        if "--" in npx_args:  # `npm exec` needs this before the server's options, and npx does not.
            npx_args.remove("--")
        return parse_npx(npx_args)

    argv = (manager, *call.args)
    # npm runs only scripts, while the others also run a package's program, as in `pnpm tsx server.ts`.
    script_index = find_script(argv) if manager != "npm" and not call.member else None
    return Command(argv, "node", script_index=script_index, directory=call.directory)


def read_manager_call(manager: str, args: list[str]) -> ManagerCall:
    """Tell a manager's own options from what it is to run."""
    directory = None
    member = None
    words: list[str] = []
    kept = []
    rest = list(args)
    while rest and rest[0] != "--":
        # npm reads options up to a `--`. The others leave all that follows a script's name to the script.
        has_name = bool(words) and words[-1] not in _RUN_WORDS
        if has_name and manager != "npm":
            break

        word = rest.pop(0)
        name, equals, value = word.partition("=")
        written = [word]
        takes_a_value = name in (*_DIRECTORY_OPTIONS[manager], *_MEMBER_OPTIONS[manager], *_NPX_VALUED)
        names_a_member = manager == "yarn" and word == "workspace" and not words
        if (takes_a_value or names_a_member) and not equals and rest:
            value = rest.pop(0)
            written.append(value)

        if name in _DIRECTORY_OPTIONS[manager] and value:
            directory = value
            continue
        kept += written
        if name in _MEMBER_OPTIONS[manager] or names_a_member:
            member = value
        elif not word.startswith("-"):
            words.append(word)
    return ManagerCall(directory, member, words + rest, kept + rest)


def names_of_env_files(command: Command | None) -> list[str]:
    """Return the names, without their directories, of the files from which Node is told to read variables."""
    names = []
    for word, following in itertools.pairwise([*command.argv, ""] if command else []):
        option, equals, value = word.partition("=")
        if option in _ENV_FILE_OPTIONS:
            names.append(posixpath.basename(value if equals else following))
    return names


def npm_name(package: str) -> str:
    """Return an npm package's name without its version: `@scope/name` for `@scope/name@1.2`."""
    # The first character is skipped, since an `@` there starts the scope.
    return package[:1] + package[1:].partition("@")[0]


def _find_runners_script(argv: tuple[str, ...]) -> int | None:
    if argv[0] not in _TYPESCRIPT_RUNNERS or argv[1:2] == ("watch",):
        return find_script(argv)
    return parse_interpreter(argv, "node", valued=_TYPESCRIPT_RUNNER_VALUED, inline=_NODE_INLINE).script_index
