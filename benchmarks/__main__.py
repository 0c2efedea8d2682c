"""Measures boxd against its targets. Start it with `benchmarks/run`, which sets up what it needs.

The measurements come in groups. A group is a function that yields its results, and that registers whatever it starts
with the ExitStack that it is given.
"""

import argparse
from contextlib import ExitStack

from benchmarks import catalog, relaying, report, starting
from tests.support import images
from tests.support.harness import REPOSITORY

GROUPS = {
    "start": starting.measure_start,
    "install": starting.measure_install,
    "edit": starting.measure_edit,
    "relay": relaying.measure_relay,
    "http": relaying.measure_http,
    "memory": relaying.measure_memory,
    "scale": relaying.measure_scale,
    "catalog": catalog.measure_catalog,
    "sessions": starting.measure_sessions,
}


def parse_arguments() -> argparse.Namespace:
    group_names = ", ".join(GROUPS)
    parser = argparse.ArgumentParser("benchmarks/run")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=group_names)
    parser.add_argument("--write", action="store_true", help="put the table and the chart in docs/")
    arguments = parser.parse_args()

    has_unknown_group = any(name not in GROUPS for name in arguments.groups)
    if has_unknown_group or (arguments.groups and arguments.write):
        parser.error(f"give --write alone, or some of {group_names}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    images.make_all()

    results = []
    print(report.TABLE_HEADER, flush=True)
    for name in arguments.groups or GROUPS:
        with ExitStack() as stack:
            for result in GROUPS[name](stack):
                results.append(result)
                print(report.table_row(result), flush=True)

    print(f"\n{report.describe_machine()}")
    if arguments.write:
        report.write_docs(results, REPOSITORY / "docs")


if __name__ == "__main__":
    main()
