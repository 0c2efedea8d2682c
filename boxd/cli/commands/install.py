"""The commands that bring in a server's code: `install` and `update`."""

import asyncio
import functools
import shlex
from typing import Annotated, Any

from typer import Argument, Exit, Option

from boxd.cli import output
from boxd.cli.commands.catalog import warn_of_held_tools
from boxd.cli.commands.editors import LookUp
from boxd.cli.commands.tools import tools_of
from boxd.cli.editor_files.grants import data_directory
from boxd.cli.installs.asking import answers_in
from boxd.cli.installs.installing import InstallDialog
from boxd.cli.installs.references import read_reference
from boxd.cli.installs.upgrading import UpgradeDialog
from boxd.cli.options import ServerOptions
from boxd.cli.parameters import ServerName, with_server_options
from boxd.cli.refusals import with_option_names
from boxd.client import Box, BoxError
from boxd.diagnostics import NoticeCode
from boxd.errors import InvalidRequestError

_Version = Annotated[str | None, Option(metavar="VERSION", help="This version, and not the latest.")]
_Use = Annotated[
    str | None, Option(metavar="OPTION", help="One of the entry's options: npm, pypi, oci, mcpb, remote or its number.")
]
_Answers = Annotated[
    list[str] | None, Option("--env", "-e", metavar="K=V", help="Answer an input. K alone passes on your own value.")
]
_DryRun = Annotated[bool, Option("--dry-run", help="Only show what it would do.")]


@functools.partial(with_server_options, but=("env", "url", "host_path", "rw", "build", "bundle"))
def install(
    reference: Annotated[
        str, Argument(metavar="REF", help="A name in the registry, as NAME[@VERSION], a server.json or an .mcpb file.")
    ],
    name: Annotated[str | None, Option("--name", metavar="NAME", help="What to call the server.")] = None,
    env: _Answers = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Grant what is proposed, without asking.")] = False,
    version: _Version = None,
    use: _Use = None,
    accept: Annotated[
        str | None,
        Option(metavar="PLACE", help="Agree to an address that is private or not HTTPS, or to another index."),
    ] = None,
    dry_run: _DryRun = False,
    lookup: LookUp = True,
    test: Annotated[bool, Option("--test/--no-test", help="Start it once it is saved.")] = True,
    *,
    options: ServerOptions,
) -> None:
    """Install a published server: ask for what it needs, save it and test it."""
    request = read_reference(reference, version) | {
        "name": name,
        "use": use,
        "answers": answers_in(env or ()),
        "options": options.to_spec(None),
        "data_directory": str(data_directory()),
        "accept": accept,
    }
    try:
        works = InstallDialog(
            reference=reference, request=request, yes=yes, dry_run=dry_run, looks_up=lookup, tests=test
        ).run()
    except BoxError as error:
        raise with_option_names(error, options) from None
    if not works:
        raise Exit(1)


def update(
    name: ServerName,
    yes: Annotated[bool, Option("--yes", "-y", help="Accept the changes to its tools, without asking.")] = False,
    env: _Answers = None,
    version: _Version = None,
    source: Annotated[
        str | None, Option("--from", metavar="REF", help="A server.json, an .mcpb file or a name in the registry.")
    ] = None,
    use: _Use = None,
    accept: Annotated[
        str | None, Option(metavar="PLACE", help="Agree to another package, host or index for the new version.")
    ] = None,
    with_home: Annotated[
        bool, Option("--with-home", help="Try the new version in the server's kept HOME, and not in an empty one.")
    ] = False,
    dry_run: _DryRun = False,
    dependencies: Annotated[bool, Option("--dependencies", help="Keep its version, and ask no registry.")] = False,
) -> None:
    """Take an installed server's newer version, or else resolve a server's dependencies afresh.

    It keeps what it had if it does not start on the new.
    """
    server = asyncio.run(Box().get(name))
    origin = server.get("origin")
    wants_a_version = any((env, version, source, use, accept))
    if (wants_a_version or with_home or dry_run) and (dependencies or not origin):
        why = "--dependencies keeps its version" if origin else f"{name} was not installed with `boxd install`"
        raise InvalidRequestError(f"Those options are for taking another version, and {why}.", "Leave them out.")

    if origin and not dependencies:
        request: dict[str, Any] = read_reference(source, version) if source else {"version": version}
        request |= {"use": use, "answers": answers_in(env or ()), "accept": accept, "with_home": with_home}
        if origin["source"] == "registry" or wants_a_version or dry_run or "url" in server:
            was_due = UpgradeDialog(name=name, request=request, yes=yes, dry_run=dry_run).run()
            if was_due or dry_run or "url" in server:
                return
        else:
            output.note(f"It came from a file. For a newer one, run `boxd update {shlex.quote(name)} --from FILE`.")
    _renew_dependencies(name)
    if origin:
        warn_of_held_tools(name, asyncio.run(Box().discover(name))["held"])
        # The daemon has only seen it answer, and a newer dependency may have spoilt its tools.
        tools_of(name)


def _renew_dependencies(name: str) -> None:
    progress = output.Progress()
    warning_codes = set()

    def show(event: dict[str, Any]) -> None:
        progress(event)
        warning_codes.add(event.get("code"))

    asyncio.run(Box().update(name, on_progress=show))
    if NoticeCode.DEPENDENCIES_HELD_BACK in warning_codes:
        outcome = f"Updated {name}, but it stays on the dependencies of its release."
    else:
        outcome = f"Updated {name}."
    output.note(f"{outcome} Processes that were running keep their versions until `boxd restart`.")
