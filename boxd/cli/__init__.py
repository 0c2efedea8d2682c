"""The `boxd` command. It manages servers through `boxd.client`, as any other program would.

`app` lists the commands, and `commands/` has one file for each group of them.
"""

import sys


def main() -> None:
    """Run the command that `sys.argv` names. An error of boxd's is printed with its fix, and gives the status 1."""
    # An editor waits for `boxd run` at every start, so that command is run before Typer is imported. It never returns.
    if sys.argv[1:2] == ["run"]:
        from boxd.cli.commands.run import run

        run(sys.argv[2:])

    from boxd.cli import fixes, output
    from boxd.cli.app import make_app
    from boxd.client import BoxError
    from boxd.errors import BoxdError

    # A server's text may have characters that the terminal's encoding lacks.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        make_app()(prog_name="boxd")
    except (BoxError, BoxdError) as error:
        output.failure(error.message, fixes.hint_for_exception(error), error.log)
        sys.exit(1)
