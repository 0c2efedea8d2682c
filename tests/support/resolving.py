"""boxd, with a file in place of DNS: `python resolving.py FILE serve`. No lookup of a test's leaves the machine.

The file is a JSON object that gives each name its answers, one for each lookup, the last of which repeats.
"""

import collections
import json
import socket
import sys
from pathlib import Path

import boxd.cli

file, lookups, real = Path(sys.argv.pop(1)), collections.Counter(), socket.getaddrinfo


def resolve(host, *args, **options):
    if host[0].isdigit():
        return real(host, *args, **options)
    if not (answers := json.loads(file.read_text()).get(host)):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    lookups[host] += 1
    return real(answers[min(lookups[host], len(answers)) - 1], *args, **options)


socket.getaddrinfo = resolve
boxd.cli.main()
