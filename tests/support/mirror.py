"""A mirror of the releases of Node and of Python's builds, on loopback."""

import hashlib
import io
import json
import os
import ssl
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import trustme

from tests.support.index import tarball

_MACHINE = os.uname().machine
NODE_BUILD = "linux-" + {"x86_64": "x64", "aarch64": "arm64"}.get(_MACHINE, _MACHINE)


def stand_in(name, printed_version):
    """A program that claims a version, and otherwise runs the sandbox's own with that version in STAND_IN."""
    return f"""#!/bin/sh
[ "$1" != --version ] || exec echo '{printed_version}'
export STAND_IN='{printed_version}'
own=$(PATH=$(echo "$PATH" | sed -E 's#/boxd/(node|python)-[^:]*:##g') command -v {name})
exec "$own" "$@"
"""


def archive_of(directory, top):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        archive.add(directory, top, filter=lambda member: None if "__pycache__" in member.name else member)
    return buffer.getvalue()


class Mirror:
    """With a folder for its CA, it speaks TLS. `settings` is the [install] table that leads to it."""

    def __init__(self, folder=None):
        self.files = {}
        self.redirects = {}
        self.requests = []
        self._nodes = []
        self._pythons = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self._server.handle_error = lambda *_: None
        self.port = self._server.server_port
        self.url = f"{'https' if folder else 'http'}://127.0.0.1:{self.port}"
        self.settings = {"node_mirror": f"{self.url}/node", "python_downloads": f"{self.url}/python.json"}
        if folder:
            authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            authority.cert_pem.write_to_path(folder / "mirror-ca.pem")
            self.settings["ca_file"] = str(folder / "mirror-ca.pem")
            plain = self._server.socket
            self._server.socket = context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def publish_node(self, version, content=None):
        """Returns the path of the archive."""
        top = f"node-v{version}-{NODE_BUILD}"
        content = content or tarball({f"{top}/bin/node": stand_in("node", f"v{version}")})
        path = f"/node/v{version}/{top}.tar.gz"
        self.files[path] = content
        checksums = f"{hashlib.sha256(content).hexdigest()}  {top}.tar.gz\n"
        self.files[f"/node/v{version}/SHASUMS256.txt"] = checksums.encode()
        self._nodes.append({"version": f"v{version}", "files": [NODE_BUILD]})
        self.files["/node/index.json"] = json.dumps(self._nodes).encode()
        return path

    def publish_python(self, version, content=None):
        """Returns the path of the archive."""
        major, minor, patch = map(int, version.split("."))
        settings = "# system configuration generated and used by the sysconfig module\nbuild_time_vars = {}\n"
        content = content or tarball(
            {
                f"python/bin/python{major}.{minor}": stand_in("python3", f"Python {version}"),
                "python/bin/python3": stand_in("python3", f"Python {version}"),
                f"python/lib/python{major}.{minor}/_sysconfigdata__linux_.py": settings,
            }
        )
        path = f"/python/cpython-{version}+1-install_only.tar.gz"
        self.files[path] = content
        self._pythons[f"cpython-{version}-linux-{_MACHINE}-gnu"] = {
            "name": "cpython",
            "os": "linux",
            "libc": "gnu",
            "arch": {"family": _MACHINE, "variant": None},
            "major": major,
            "minor": minor,
            "patch": patch,
            "prerelease": "",
            "variant": None,
            "url": self.url + path.replace("+", "%2B"),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        self.files["/python.json"] = json.dumps(self._pythons).encode()
        return path

    def _handler(self):
        mirror = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = unquote(self.path)
                mirror.requests.append(path)
                body = mirror.files.get(path, b"")
                self.send_response(302 if path in mirror.redirects else 200 if path in mirror.files else 404)
                if path in mirror.redirects:
                    self.send_header("Location", mirror.redirects[path])
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        return Handler
