"""The `boxd` command. What manages servers goes through the client, as any program's calls would."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        from boxd.cli.commands.run import run

        run(sys.argv[2:])

    from boxd.cli import fixes, output
    from boxd.cli.app import make_app
    from boxd.client import BoxError
    from boxd.errors import BoxdError

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        make_app()(prog_name="boxd")
    except (BoxError, BoxdError) as error:
        data = error.as_json() if isinstance(error, BoxdError) else vars(error)
        output.failure(error.message, fixes.hint_of(data), error.log)
        sys.exit(1)
