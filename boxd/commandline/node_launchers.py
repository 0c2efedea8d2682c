"""Reads the command lines of Node, and of the programs that install and start a Node server."""

from boxd.commandline.command import Command, find_script, parse_interpreter
from boxd.commandline.launcher_options import read_options

_NPX_IGNORED = {"-y", "--yes", "-q", "--quiet", "-s", "--silent", "--prefer-online", "--prefer-offline", "--no-install"}
_NPX_IGNORED |= {"--bun"}  # From `bunx`.
_NODE_INLINE = {"-e", "--eval", "-p", "--print"}
_NODE_VALUED = {"-r", "--require", "--import", "--loader", "--experimental-loader", "--env-file", "-C", "--conditions"}


def parse_node(args: list[str]) -> Command:
    """Read the arguments of `node`."""
    return parse_interpreter(("node", *args), "node", valued=_NODE_VALUED, inline=_NODE_INLINE)


def parse_npx(args: list[str]) -> Command:
    """Read the arguments of `npx`."""
    aliases = {"-p": "--package"}
    options = read_options("npx", args, valued={"--package", "--registry"}, flags=_NPX_IGNORED, aliases=aliases)
    first, *rest = options.rest

    packages = options.values("--package")
    if packages:
        tool = packages[0]
        program = first
    else:
        tool = first
        program = npm_name(first).rpartition("/")[2]  # The package's name, without its scope and its version.

    argv = (program, *rest)
    return Command(
        argv,
        "node",
        script_index=find_script(argv),
        tool=tool,
        guessed=not packages,
        packages=packages[1:],
        installer_options=options.words({"--registry"}),
    )


def parse_npm(args: list[str]) -> Command:
    """Read the arguments of `npm`."""
    if args and args[0] in ("exec", "x"):
        npx_args = args[1:]
        if "--" in npx_args:  # `npm exec` needs this before the server's options, and npx does not.
            npx_args.remove("--")
        return parse_npx(npx_args)

    if "--prefix" in args[:-1]:
        index = args.index("--prefix")
        other_args = args[:index] + args[index + 2 :]
        return Command(("npm", *other_args), "node", directory=args[index + 1])
    return Command(("npm", *args), "node")


def npm_name(package: str) -> str:
    """Return an npm package's name without its version: `@scope/name` for `@scope/name@1.2`."""
    # The first character is skipped, since an `@` there starts the scope.
    return package[:1] + package[1:].partition("@")[0]
