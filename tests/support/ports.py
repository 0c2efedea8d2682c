"""Ports of this machine's loopback, for the tests of `box.ports`."""

import socket

# For the probe. What listens answers one connection, once that has ended its half.
LISTEN = """
    import socket, threading

    def listen(address, port, name):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)

        def answer_once():
            # The port is free before the answer goes out, so that a test can listen again at once.
            with listener:
                connection, _ = listener.accept()
            with connection:
                connection.sendall(name.encode() + b" got " + connection.makefile("rb").read().strip())

        threading.Thread(target=answer_once, daemon=True).start()

    def connect(host, port):
        return attempt(lambda: socket.create_connection((host, port), 5).close())
"""


def free_port():
    """One that the system has chosen."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def knock(port, host="127.0.0.1"):
    """Send a line and the end of the stream. Return the reply, or "refused" or "reset"."""
    try:
        with socket.create_connection((host, port), 60) as connection:
            connection.sendall(b"code\n")
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile() as reply:
                return reply.read() or "reset"
    except ConnectionRefusedError:
        return "refused"
    except TimeoutError:
        raise
    except OSError:
        return "reset"
