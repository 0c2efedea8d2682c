"""Measures boxd against its targets. benchmarks/run sets up what this needs."""

import argparse
import contextlib

from benchmarks import report
from benchmarks.catalog import catalog
from benchmarks.relaying import http, memory, relay, scale
from benchmarks.starting import edit, install, sessions, start
from tests.support import images
from tests.support.harness import REPOSITORY

GROUPS = {group.__name__: group for group in (start, install, edit, relay, http, memory, scale, catalog, sessions)}

parser = argparse.ArgumentParser("benchmarks/run")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
parser.add_argument("--write", action="store_true", help="put the table and the chart in docs/")
asked = parser.parse_args()
if set(asked.groups) - GROUPS.keys() or (asked.groups and asked.write):
    parser.error(f"give --write alone, or some of {', '.join(GROUPS)}")

images.make_all()
results = []
print(report.HEAD, flush=True)
for name in asked.groups or GROUPS:
    with contextlib.ExitStack() as stack:
        for result in GROUPS[name](stack):
            results.append(result)
            print(report.row(result), flush=True)
print(f"\n{report.machine()}")
if asked.write:
    report.write_docs(results, REPOSITORY / "docs")
