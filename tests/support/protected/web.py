"""A small web server on loopback, which keeps every request."""

import json
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl


@dataclass
class Received:
    """A request."""

    method: str
    path: str
    query: dict
    headers: Message
    body: str

    @property
    def form(self):
        return dict(parse_qsl(self.body))

    def __str__(self):
        """All of it, to search for a token in."""
        return f"{self.method} {self.path} {self.query}\n{self.headers}{self.body}"


@dataclass
class Answer:
    """A response. A body that is a string is HTML, and any other is JSON."""

    status: int
    body: object = ""
    headers: dict = field(default_factory=dict)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        request = Received(self.command, path, dict(parse_qsl(query)), self.headers, body)
        self.server.seen.append(request)
        answer = self.server.intercept(request) or self.server.answer(request)
        is_html = isinstance(answer.body, str)
        content = (answer.body if is_html else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        self.send_header("Content-Type", "text/html; charset=utf-8" if is_html else "application/json")
        self.send_header("Content-Length", str(len(content)))
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class Origin(ThreadingHTTPServer):
    """Serves while it is entered. A subclass gives `answer`.

    A test may replace `intercept`, which gets each request first. It can wait, or return an `Answer` of its own.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.origin = f"http://127.0.0.1:{self.port}"
        self.seen = []
        self.intercept = lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
