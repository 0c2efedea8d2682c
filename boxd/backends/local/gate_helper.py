"""Runs for a moment in a sandbox's network namespace, makes the gate's sockets there, and passes them out.

Its source is passed to `python -c`. It imports little, since every session with a host list waits for it.
Arguments: `join:FD:...` (descriptors of namespaces), `address:IP:NETMASK` and `listen:IP:PORT`.
"""

import _socket
import fcntl
import sys

_SET_ADDRESS, _SET_NETMASK = 0x8916, 0x891C


def join(*namespaces: str) -> None:
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    for descriptor in namespaces:
        if libc.setns(int(descriptor), 0):
            raise OSError(ctypes.get_errno(), "cannot join the sandbox's network")


def add_address(label: str, address: str, netmask: str) -> None:
    control = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    for request, value in (_SET_ADDRESS, address), (_SET_NETMASK, netmask):
        where = _socket.AF_INET.to_bytes(2, sys.byteorder) + bytes(2) + _socket.inet_aton(value)
        fcntl.ioctl(control.fileno(), request, (label.encode().ljust(16, b"\0") + where).ljust(40, b"\0"))


def main(orders: list[str]) -> None:
    listeners = []
    for number, (verb, *values) in enumerate(order.split(":") for order in orders):
        if verb == "join":
            join(*values)
        elif verb == "address":
            add_address(f"lo:{number}", *values)
        else:
            listeners.append(_socket.socket())
            listeners[-1].bind((values[0], int(values[1])))
            listeners[-1].listen(128)
    names = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    names.bind(("127.0.0.1", 53))
    resets = _socket.socket(_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_TCP)
    descriptors = b"".join(each.fileno().to_bytes(4, sys.byteorder) for each in (names, resets, *listeners))
    way_out = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    way_out.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)], 0, "gate.sock")


if __name__ == "__main__":
    main(sys.argv[1:])
