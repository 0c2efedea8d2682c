"""Tells from an install's output that it lacked a compiler or a library, and leads node-gyp to Node's headers.

An image has no compiler, so that a server has none. An install that turns out to need one is tried once more, in the
same image with COMPILER added. What it builds there runs in the server's image, which has the same libraries.
"""

import re
from dataclasses import replace

from boxd.backends import Image
from boxd.backends.packages import Packages
from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import InstallFailedError

# node-gyp needs Python too. Node's headers come with Node.
COMPILER = Packages(("g++", "gcc", "libc6-dev", "make", "pkg-config", "python3-dev"))

# This finds the headers that came with the Node in use, and then becomes the command in its arguments. The first
# variable is for an older node-gyp, and the second for a newer one.
_USE_NODES_HEADERS = """
set -- "$(readlink -f "$(command -v node)" 2>/dev/null)" "$@"
if [ -f "${1%/bin/*}/include/node/node.h" ]; then
    export npm_config_nodedir="${npm_config_nodedir:-${1%/bin/*}}"
    export npm_package_config_node_gyp_nodedir="$npm_config_nodedir"
fi
shift
exec "$@"
"""

_MAX_LINE_CHARS = 2000
_TOOL = r"(?<![\w.-])(?:[\w/-]{1,60}[-/])?(?:gcc|g\+\+|cc|c\+\+|make|pkg-config)(?![\w.+-])"
_ABSENT = r"(?:not found|No such file or directory|ENOENT)"
_LACKS_A_COMPILER = re.compile(
    rf"{_TOOL}.{{0,20}}{_ABSENT}|{_ABSENT}.{{0,4}}{_TOOL}|unable to execute .?{_TOOL}"
    r"|\b(?:Python|pyconfig|stdio|stdlib)\.h: No such file"
    r"|gyp ERR! find Python"
    r"|Unknown compiler\(s\)|No CMAKE_(?:C|CXX)_COMPILER|CMAKE_(?:C_COMPILER|CXX_COMPILER|MAKE_PROGRAM) (?:is )?not set"
    r"|no acceptable C compiler|Failed to find tool\. Is .(?:cc|gcc|c\+\+|g\+\+)"
    r"|(?i:(?:no|requires an?|needs an?|find an?) (?:working |suitable )?C(?:\+\+)? compiler)"
    r"|(?i:C(?:\+\+)? compiler (?:is |was )?(?:required|needed|not found))"
)
_LACKS_A_FILE = re.compile(
    r"fatal error: ([\w./+-]{1,80}\.h(?:pp)?): No such file"
    r"|\b(\w{1,20}[_-]config)(?: executable|: command|:)? not found"
    r"|Package '?([\w.+-]{1,60}?)'?,? (?:was not found in the pkg-config|required by .{1,40} not found)"
)
# The packages of the libraries that are most often built against, by a header, a program or a name in pkg-config.
_DEVELOPMENT_PACKAGES = {
    "libpq-dev": ("libpq-fe.h", "pg_config", "libpq"),
    "default-libmysqlclient-dev": ("mysql.h", "mysql_config", "mariadb_config", "mysqlclient"),
    "libssl-dev": ("openssl/ssl.h", "openssl/opensslv.h", "openssl/evp.h", "openssl"),
    "libffi-dev": ("ffi.h", "libffi"),
    "zlib1g-dev": ("zlib.h", "zlib"),
    "unixodbc-dev": ("sql.h",),
    "libsqlite3-dev": ("sqlite3.h",),
    "libkrb5-dev": ("krb5-config", "gssapi/gssapi.h"),
    "libcairo2-dev": ("cairo.h", "cairo"),
    "libsecret-1-dev": ("libsecret-1",),
    "libgraphviz-dev": ("graphviz/cgraph.h",),
    "portaudio19-dev": ("portaudio.h",),
}


class CompilerNeededError(InstallFailedError):
    """An install has failed for want of a compiler."""


def with_nodes_headers(image: Image) -> Image:
    """Return the same image for an install, in which node-gyp does not download the headers that Node has already."""
    return replace(image, wrapper=(*image.wrapper, "sh", "-c", _USE_NODES_HEADERS, "boxd"))


class BuildNeeds:
    """What one install says that it lacked. Give it each line, since the telling one is seldom the last."""

    def __init__(self) -> None:
        self.lacks_compiler = False
        # A header, a program or a library that a build looked for in vain.
        self.missing_file: str | None = None

    def read_line(self, line: str) -> None:
        line = line[:_MAX_LINE_CHARS]
        if _LACKS_A_COMPILER.search(line):
            self.lacks_compiler = True
        elif self.missing_file is None:
            found = _LACKS_A_FILE.search(line)
            self.missing_file = found[found.lastindex or 0] if found else None

    def explain(self, error: InstallFailedError) -> None:
        """Replace the advice of a failed install, if its output has told of a library that it lacked."""
        if self.missing_file:
            package = _development_package(self.missing_file)
            error.advice = f"A dependency is compiled against a library, and found no {self.missing_file}."
            error.fixes = (SetOption(BoxKey.PACKAGES, package, purpose="To add that library's -dev package"),)


def _development_package(missing_file: str) -> str | None:
    for package, files in _DEVELOPMENT_PACKAGES.items():
        if missing_file in files:
            return package
    return None
