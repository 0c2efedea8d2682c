"""A private package index for uv, pip and npm, with its own CA and a token."""

import base64
import hashlib
import io
import json
import ssl
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import trustme

TOKEN = "index-token-5f2c91d7"


def wheel(name, version, code="", scripts=(), requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": "[console_scripts]\n" + "".join(f"{each} = {name}:main\n" for each in scripts),
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return f"{name}-{version}-py3-none-any.whl", buffer.getvalue()


def tarball(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            content = text if isinstance(text, bytes) else text.encode()
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_files(name, code=""):
    """A package whose build runs `code`, and needs nothing from an index. `code` can set its module's `SEEN`."""
    backend = f"""
import os, subprocess, zipfile
SEEN = ""
{code}
def build_wheel(directory, *_, **__):
    info = "{name}-1.0.dist-info"
    with zipfile.ZipFile(f"{{directory}}/{name}-1.0-py3-none-any.whl", "w") as archive:
        archive.writestr("{name}.py", f"VERSION = 'built'; SEEN = {{SEEN!r}}")
        archive.writestr(f"{{info}}/METADATA", "Metadata-Version: 2.1\\nName: {name}\\nVersion: 1.0\\n")
        archive.writestr(f"{{info}}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        archive.writestr(f"{{info}}/RECORD", "")
    return "{name}-1.0-py3-none-any.whl"
build_editable = build_wheel
"""
    build_system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return {"backend.py": backend, "pyproject.toml": f'[project]\nname = "{name}"\nversion = "1.0"\n{build_system}'}


def sdist(name, code=""):
    return f"{name}-1.0.tar.gz", tarball({f"{name}-1.0/{path}": text for path, text in build_files(name, code).items()})


class Index:
    """With `tokens=None` it is open to all, and without a folder for its CA it speaks plain HTTP."""

    def __init__(self, address, folder=None, name=None, tokens=(TOKEN,)):
        self.tokens = tokens
        self.requests = []
        # Cleared, it holds back every download.
        self.flowing = threading.Event()
        self.flowing.set()
        self.down = False
        self._pages = {}
        self._files = {}
        self._server = ThreadingHTTPServer((address, 0), self._handler())
        self._server.handle_error = lambda *_: None  # Installers get killed in mid-request.
        if folder:
            authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            authority.issue_cert(name or address).configure_cert(context)
            self.ca_file = folder / "index-ca.pem"
            authority.cert_pem.write_to_path(self.ca_file)
            plain = self._server.socket
            self._server.socket = context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
        self.host = f"{name or address}:{self._server.server_port}"
        self.url = f"{'https' if folder else 'http'}://{self.host}"
        self.python_url = self.url.replace("://", f"://user:{TOKEN}@") + "/simple"
        self.npmrc = f"registry={self.url}/npm/\n//{self.host}/npm/:_authToken={TOKEN}\n"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    def publish(self, name, version, *, date="2026-01-01", **options):
        self.publish_file(name, *wheel(name, version, **options), date=date)

    def publish_file(self, name, filename, content, *, date="2026-01-01"):
        self._files[f"/files/{filename}"] = content
        page = self._pages.setdefault(f"/simple/{name}/", {"meta": {"api-version": "1.1"}, "name": name, "files": []})
        hashes = {"sha256": hashlib.sha256(content).hexdigest()}
        entry = {"filename": filename, "url": f"/files/{filename}", "hashes": hashes, "size": len(content)}
        page["files"].append(entry | {"upload-time": f"{date}T00:00:00Z"})

    def hide_dates(self, name):
        for entry in self._pages[f"/simple/{name}/"]["files"]:
            del entry["upload-time"]

    def publish_npm(self, name, version, *, date="2026-01-01", code="", **fields):
        package = {"name": name, "version": version, **fields}
        source = f"#!/usr/bin/env node\nexports.version = {version!r};\n{code}"
        content = tarball({"package/package.json": json.dumps(package), "package/index.js": source})
        path = f"/npm/{name}/-/{version}.tgz"
        self._files[path] = content
        page = self._pages.setdefault(f"/npm/{name}", {"name": name, "versions": {}, "time": {}})
        dist = {"tarball": self.url + path, "shasum": hashlib.sha1(content).hexdigest()}
        page["versions"][version] = package | {"dist": dist}
        page["time"][version] = f"{date}T00:00:00.000Z"
        page["dist-tags"] = {"latest": version}

    def sha256(self, filename):
        (content,) = [content for path, content in self._files.items() if path.endswith(filename)]
        return hashlib.sha256(content).hexdigest()

    def downloads(self, name):
        return [path for path in self.requests if path in self._files and name in path]

    def _handler(self):
        index = self

        def admits(header):
            basic = ["Basic " + base64.b64encode(f"user:{token}".encode()).decode() for token in index.tokens or ()]
            return index.tokens is None or header in basic or header in [f"Bearer {token}" for token in index.tokens]

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path, kind, body = unquote(self.path), "application/octet-stream", b""
                status = 503 if index.down else 200 if admits(self.headers["Authorization"]) else 401
                if status == 200 and self.command == "GET":
                    index.requests.append(path)
                if status == 200 and path in index._files:
                    index.flowing.wait()
                    body = index._files[path]
                elif status == 200 and path in index._pages:
                    kind = "application/json" if path.startswith("/npm") else "application/vnd.pypi.simple.v1+json"
                    body = json.dumps(index._pages[path]).encode()
                elif status == 200:
                    status = 404
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        return Handler
