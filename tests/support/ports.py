"""Ports of this machine's loopback, for the tests of `box.ports`."""

import socket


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
