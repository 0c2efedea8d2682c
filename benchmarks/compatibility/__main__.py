"""Tries the servers one at a time. Start it with `benchmarks/run-compatibility`, which sets up what it needs."""

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.compatibility import report
from benchmarks.compatibility.servers import read_servers
from benchmarks.compatibility.trial import try_server
from benchmarks.contenders import temporary_directory
from tests.support import images
from tests.support.harness import REPOSITORY, Daemon

# The tests' harness points these at an empty folder. Here a server may get its runtime as it would for a user.
_MIRROR_VARIABLES = ("UV_PYTHON_INSTALL_MIRROR", "NODEJS_ORG_MIRROR")


def parse_arguments(known_names: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/run-compatibility")
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known_names))
    parser.add_argument("--backend", choices=("docker", "bubblewrap"), default="docker")
    parser.add_argument("--write", action="store_true", help="put the table in docs/compatibility.md")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the installs and each server's output here")
    parser.add_argument(
        "--install-network", action="append", metavar="HOST", help="let installs reach only this; repeat it for more"
    )
    arguments = parser.parse_args()

    has_unknown_name = any(name not in known_names for name in arguments.names)
    if has_unknown_name or (arguments.names and arguments.write):
        parser.error(f"give either --write, or some of {', '.join(known_names)}")
    return arguments


def start_daemon(stack: ExitStack, folder: Path, backend: str, install_network: list[str] | None) -> Daemon:
    """Start a daemon with the default policy. It has no mount roots, so that `wrap` must propose them."""
    config = {"allowed_mount_roots": []}
    if install_network:
        config["profiles"] = {"default": {"defaults": {"install_network": install_network}}}
    daemon = Daemon(folder, config, program=[Path(sys.executable).with_name("boxd")], backend=backend)

    for name in _MIRROR_VARIABLES:
        if name in os.environ:
            daemon.env[name] = os.environ[name]
        else:
            del daemon.env[name]

    daemon.start()
    stack.callback(daemon.stop)
    return daemon


def main() -> int:
    servers = read_servers()
    arguments = parse_arguments(list(servers))
    if arguments.backend == "docker":
        images.make_all()

    outcomes = []
    with ExitStack() as stack:
        folder = (arguments.keep or temporary_directory(stack)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        daemon = start_daemon(stack, folder, arguments.backend, arguments.install_network)

        print(report.TABLE_HEADER, flush=True)
        for name in arguments.names or servers:
            outcome = try_server(daemon, servers[name], folder / "servers" / name)
            outcomes.append(outcome)
            print(report.table_row(outcome), flush=True)

    print(f"\n{report.summary(outcomes)}")
    if arguments.write:
        report.write_docs(outcomes, arguments.backend, REPOSITORY / "docs/compatibility.md")
    return 1 if any(outcome.failure for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
