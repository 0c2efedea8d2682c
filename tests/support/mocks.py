"""Services on the host's loopback for a sandbox to ask for: a web server, an echo server and a proxy."""

import contextlib
import socket
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def handle_error(self, *_):
        """Clients that are refused, or killed, hang up in mid-request."""


@contextlib.contextmanager
def serving(handler, address, certificate=None):
    with _Server((address, 0), handler) as server:
        if certificate:
            certificate.configure_cert(context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
            server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        server.port, server.seen = server.server_address[1], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Web(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers["Host"])
        body = f"hello {self.headers['Host'].partition(':')[0]}".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def web(certificate=None, address="127.0.0.1"):
    """It greets the name that it was asked by."""
    return serving(_Web, address, certificate)


class _Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.seen.append(self.client_address)
        self.wfile.write(b"ready\n")
        self.wfile.write(self.rfile.read())


def echo():
    """Like a database it speaks first. It gives its input back once that has ended."""
    return serving(_Echo, "127.0.0.1")


def proxy(to_port, login=None, certificate=None):
    """Whatever it is asked for, it connects to this port on loopback."""

    class Tunnel(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.server.seen.append(self.path)
            self.send_response(200 if self.headers["Proxy-Authorization"] == login else 407)
            self.end_headers()
            if self.headers["Proxy-Authorization"] == login:
                with socket.create_connection(("127.0.0.1", to_port)) as far:
                    threading.Thread(target=_copy, args=(self.connection, far), daemon=True).start()
                    _copy(far, self.connection)

        def log_message(self, *_):
            pass

    return serving(Tunnel, "127.0.0.1", certificate)


def _copy(source, destination):
    with contextlib.suppress(OSError):
        while chunk := source.recv(65536):
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)
