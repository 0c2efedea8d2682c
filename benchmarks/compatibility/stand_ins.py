"""What takes the place of outside hosts and of a user's files. The servers here listen on loopback only."""

import json
import ssl
import struct
import subprocess
import threading
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import BaseRequestHandler, StreamRequestHandler, ThreadingTCPServer
from typing import Any
from urllib.parse import urlsplit

import trustme
from pypdf import PdfWriter

# A server that may reach any public host gets this name instead. Some such servers refuse `localhost`.
WEB_HOST = "stand-in.test"
_PAGE = """<!doctype html>
<html><head><title>A stand-in</title></head><body><main><article>
<h1>A page for the compatibility run</h1>
<p>This page takes the place of one on the web. It has a few whole sentences, since some servers keep only the text
that looks like an article, and leave out whatever is short enough to be a menu.</p>
<p>The word of the day is {word}, and a server that has really read this page can repeat it.</p>
</article></main></body></html>
"""
_POSTGRES_TEXT_TYPE = 25


class StandIns:
    """A web server and a database for one trial, whose answers contain `word`.

    The web server has a page at each path that ends in `.html`, and the JSON in `replies` at their paths. It is also a
    proxy that forwards nothing: it answers each request itself, with a certificate that `authority` has signed.
    """

    def __init__(self, stack: ExitStack, word: str) -> None:
        self.word = word
        self.replies: dict[str, Any] = {}
        self.authority = trustme.CA()
        self.web_port = self._listen(stack, _WebHandler)
        self.database_port = self._listen(stack, _PostgresHandler)

    def _listen(self, stack: ExitStack, handler: type[BaseRequestHandler]) -> int:
        listener = stack.enter_context(ThreadingTCPServer(("127.0.0.1", 0), handler))
        listener.daemon_threads = True
        listener.stand_ins = self
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        stack.callback(listener.shutdown)
        _, port = listener.server_address
        return port


class _WebHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        stand_ins = self.server.stand_ins
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path

        if path in stand_ins.replies:
            self._send("application/json", json.dumps(stand_ins.replies[path]))
        elif path.endswith(".html"):
            self._send("text/html; charset=utf-8", _PAGE.format(word=stand_ins.word))
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        self.do_GET()

    def do_CONNECT(self) -> None:
        self.send_response(HTTPStatus.OK)
        self.end_headers()

        host, _, _ = self.path.rpartition(":")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.server.stand_ins.authority.issue_cert(host).configure_cert(context)
        # A client that does not trust the certificate, such as a check for updates, ends the handshake.
        with suppress(ssl.SSLError), context.wrap_socket(self.connection, server_side=True) as tunnel:
            _WebHandler(tunnel, self.client_address, self.server)

    def log_message(self, *_: object) -> None:
        """Keep the requests out of the run's output."""

    def _send(self, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class _PostgresHandler(StreamRequestHandler):
    """Speaks enough of PostgreSQL's protocol to let anyone in, and to answer each SELECT with one row."""

    def handle(self) -> None:
        self._read_payload()
        self._send(b"R", struct.pack("!i", 0))
        self._send(b"Z", b"I")

        while self.rfile.read(1) == b"Q":
            query = self._read_payload()
            if query.startswith(b"SELECT"):
                self._send_row(self.server.stand_ins.word.encode())
            self._send(b"C", b"SELECT 1\0")
            self._send(b"Z", b"I")

    def _send_row(self, value: bytes) -> None:
        column = b"word\0" + struct.pack("!ihihih", 0, 0, _POSTGRES_TEXT_TYPE, -1, -1, 0)
        self._send(b"T", struct.pack("!h", 1) + column)
        self._send(b"D", struct.pack("!hi", 1, len(value)) + value)

    # A message's length counts its own four bytes.
    def _read_payload(self) -> bytes:
        return self.rfile.read(int.from_bytes(self.rfile.read(4)) - 4)

    def _send(self, kind: bytes, payload: bytes) -> None:
        self.wfile.write(kind + struct.pack("!i", len(payload) + 4) + payload)


def make_project(project: Path, word: str) -> None:
    """Make a git repository that has `word` in a note, in the title of a PDF and in the message of its commit."""
    project.mkdir()
    (project / "note.txt").write_text(word)

    pdf = PdfWriter()
    pdf.add_blank_page(width=200, height=200)
    pdf.add_metadata({"/Title": word})
    pdf.write(project / "paper.pdf")

    git = ["git", "-C", project, "-c", "user.name=Ada", "-c", "user.email=ada@example.com", "-c", "commit.gpgsign=no"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", word]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
