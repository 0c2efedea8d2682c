"""Asks about a package that would come from another index than the one in which its entry says it is published."""

import shlex
from typing import Any

from boxd.cli import output
from boxd.cli.installs.asking import can_ask
from boxd.errors import ForbiddenError


def warn_of_an_unused_index(preview: dict[str, Any]) -> None:
    if preview["unused_index"]:
        output.warning(
            f"{preview['must_accept']} is published at {preview['unused_index']['url']}, and this machine would ask "
            "another index. A package of that name there may be a stranger's, and would get the server's keys."
        )


def agree_to_the_machines_index(request: dict[str, Any], preview: dict[str, Any], *, yes: bool) -> None:
    """Put the user's agreement into the request, or raise. `--yes` does not give it."""
    package = preview["must_accept"]
    if not preview["unused_index"] or request["accept"] == package:
        return
    if yes or not can_ask() or not output.confirm(f"Take {package} from this machine's index?"):
        raise ForbiddenError(
            f"{package} was not taken from this machine's index, and nothing was changed.",
            f"{preview['unused_index']['advice']} If your own index has the same package, "
            f"add --accept {shlex.quote(package)}.",
        )
    request["accept"] = package
