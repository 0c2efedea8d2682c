"""The commands for editors' config files: `wrap`, `unwrap`, `import` and `export`.

This file declares their options. `boxd.cli.editor_files` does the work.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from boxd.cli.editor_files import exporting, importing, wrapping
from boxd.cli.editor_files.entries import EditorFile
from boxd.cli.editor_files.lookup import Lookups
from boxd.editors.document import Editor
from boxd.errors import InvalidRequestError

File = Annotated[Path, Argument(metavar="FILE", help="A client's config file.", allow_dash=True, readable=False)]
Only = Annotated[list[str] | None, Option(metavar="NAME", help="Just this entry. Repeat it for more.")]
WhichClient = Annotated[Editor | None, Option(help="Whose file it is, where its path does not tell.")]
Workspace = Annotated[str | None, Option(metavar="DIR", help="The folder that the client has open.")]
Inputs = Annotated[list[str] | None, Option("--input", metavar="ID=VALUE", help="For VS Code's ${input:ID}.")]
LookUp = Annotated[bool, Option("--lookup/--no-lookup", help="Ask the index what an unknown package depends on.")]
KeepMcpRemote = Annotated[bool, Option("--keep-mcp-remote", help="Offer no remote server in place of mcp-remote.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the diff, and change nothing.")]


def wrap(
    file: File,
    only: Only = None,
    client: WhichClient = None,
    workspace: Workspace = None,
    inputs: Inputs = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Grant what is proposed without asking.")] = False,
    dry_run: DryRun = False,
    lookup: LookUp = True,
    keep_mcp_remote: KeepMcpRemote = False,
) -> None:
    """Make a client's own config file start its servers through boxd. Exits with 1 if any is left out or fails."""
    _check_can_be_rewritten(file)
    editor_file = EditorFile(file, only, client, workspace, inputs, Lookups(is_patient=not dry_run) if lookup else None)
    if not wrapping.wrap_file(editor_file, yes=yes, dry_run=dry_run, keep_mcp_remote=keep_mcp_remote):
        raise Exit(1)


def unwrap(file: File, only: Only = None, dry_run: DryRun = False) -> None:
    """Undo `boxd wrap`. The mount roots, the data directories and the remote servers stay."""
    _check_can_be_rewritten(file)
    wrapping.unwrap_file(EditorFile(file, only), dry_run=dry_run)


def import_(
    file: File,
    only: Only = None,
    client: WhichClient = None,
    workspace: Workspace = None,
    inputs: Inputs = None,
    replace: Annotated[bool, Option("--replace", help="Replace saved servers of the same names.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Answer yes to each question about an entry.")] = False,
    lookup: LookUp = True,
    keep_mcp_remote: KeepMcpRemote = False,
) -> None:
    """Save the servers of another client's config file; - is stdin. Exits with 1 if any is refused."""
    editor_file = EditorFile(file, only, client, workspace, inputs, Lookups() if lookup else None)
    if not importing.import_file(editor_file, replace=replace, yes=yes, keep_mcp_remote=keep_mcp_remote):
        raise Exit(1)


def export(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="By default, every enabled server.")] = None,
    client: Annotated[Editor | None, Option(help="Write this client's form, instead of mcpServers JSON.")] = None,
    specs: Annotated[bool, Option("--specs", help="Write the specs themselves, for `boxd import` elsewhere.")] = False,
    everything: Annotated[bool, Option("--all", help="Write all servers and agents, for `boxd apply`.")] = False,
    plain: Annotated[
        list[str] | None, Option(metavar="NAME", help="With --all: show this variable's value. It may be a pattern.")
    ] = None,
) -> None:
    """Print the config that lets a client use saved servers, or with --all their whole list. No key is in it."""
    if everything and (names or client or specs):
        raise InvalidRequestError("--all takes no names, --client or --specs.", "Leave them out.")
    if everything:
        exporting.print_list(plain or [])
        return
    if plain:
        raise InvalidRequestError("--plain is only for --all.", "Add that, or leave it out.")

    servers = exporting.fetch_servers(names)
    if client == Editor.LANGBOT:
        exporting.print_langbot_records(servers)
    elif specs:
        exporting.print_specs(servers)
    else:
        # A disabled server gets an entry only if it is asked for by name.
        wanted = [server for server in servers if server["enabled"] or names]
        exporting.print_entries(wanted, client)


def _check_can_be_rewritten(file: Path) -> None:
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise InvalidRequestError(f"{file} is not a file that can be rewritten.", "Name the client's config file.")
