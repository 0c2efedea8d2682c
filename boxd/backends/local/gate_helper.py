"""A script that makes sockets in a sandbox's network namespace, passes them to the daemon, and exits.

Its source is given to `python -c`, so it can import nothing of boxd's. Every session with a host list waits for it, so
it imports very little, and uses `_socket`, which loads much faster than `socket`.

Each argument is an order, and they are carried out in turn:

    join:FD:...          join the namespaces that these descriptors stand for
    address:IP:NETMASK   add an address to the loopback device
    listen:IP:PORT       listen for TCP connections
    gate                 make the socket for DNS, and then the raw socket that sees resets
    unconnected:COUNT    make that many TCP sockets for IPv4, each followed by one for IPv6 if the kernel has that

It then sends one message to `gate.sock` in its working directory. That carries the sockets, in the order in which they
were made. `boxd.backends.local.helper_sockets` receives it.
"""

import _socket
import errno
import fcntl
import sys

# These `ioctl` requests set the address and the netmask of a network interface.
_SIOCSIFADDR = 0x8916
_SIOCSIFNETMASK = 0x891C
# Both take a `struct ifreq`, which has the interface's name and then a `struct sockaddr_in`.
_IFREQ_BYTES = 40
_INTERFACE_NAME_BYTES = 16

_DESCRIPTOR_BYTES = 4
_LISTEN_BACKLOG = 128
_DNS_ADDRESS = ("127.0.0.1", 53)
_DAEMON_SOCKET = "gate.sock"


def join_namespaces(descriptors: list[str]) -> None:
    """Move this process into each of these namespaces in turn."""
    # Only bubblewrap gives this order. On Docker, the copy of Python lacks the library that ctypes needs.
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    for descriptor in descriptors:
        if libc.setns(int(descriptor), 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot join the sandbox's network")


def add_address(interface: str, address: str, netmask: str) -> None:
    """Give an address to an alias of a network device, such as `lo:1`."""
    control = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(control.fileno(), _SIOCSIFADDR, pack_ifreq(interface, address))
    fcntl.ioctl(control.fileno(), _SIOCSIFNETMASK, pack_ifreq(interface, netmask))


def pack_ifreq(interface: str, address: str) -> bytes:
    """Return a `struct ifreq` that holds an interface's name and an IPv4 address."""
    name = interface.encode().ljust(_INTERFACE_NAME_BYTES, b"\0")
    family = _socket.AF_INET.to_bytes(2, sys.byteorder)
    no_port = bytes(2)
    request = name + family + no_port + _socket.inet_aton(address)
    return request.ljust(_IFREQ_BYTES, b"\0")


def listen(address: str, port: int) -> _socket.socket:
    """Return a TCP socket that listens at this address."""
    listener = _socket.socket()
    listener.bind((address, port))
    listener.listen(_LISTEN_BACKLOG)
    return listener


def make_gate_sockets() -> list[_socket.socket]:
    """Return the two sockets that every gate has."""
    dns_socket = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    dns_socket.bind(_DNS_ADDRESS)
    reset_socket = _socket.socket(_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_TCP)
    return [dns_socket, reset_socket]


def make_unconnected_sockets(count: int) -> list[_socket.socket]:
    """Return TCP sockets with which the daemon can connect to this network's loopback."""
    sockets = []
    for _ in range(count):
        sockets.append(_socket.socket(_socket.AF_INET))
        try:
            sockets.append(_socket.socket(_socket.AF_INET6))
        except OSError as error:
            if error.errno != errno.EAFNOSUPPORT:
                raise
    return sockets


def send_to_daemon(sockets: list[_socket.socket]) -> None:
    """Pass the sockets to the daemon. They stay in this network namespace, though the daemon is in another."""
    descriptors = b"".join(each.fileno().to_bytes(_DESCRIPTOR_BYTES, sys.byteorder) for each in sockets)
    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)
    sender = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
    sender.sendmsg([b"!"], [rights], 0, _DAEMON_SOCKET)


def main(orders: list[str]) -> None:
    """Carry out the orders, and send the sockets that they make to the daemon."""
    sockets = []
    for number, order in enumerate(orders):
        verb, *values = order.split(":")
        if verb == "join":
            join_namespaces(values)
        elif verb == "address":
            address, netmask = values
            add_address(f"lo:{number}", address, netmask)
        elif verb == "listen":
            address, port = values
            sockets.append(listen(address, int(port)))
        elif verb == "gate":
            sockets += make_gate_sockets()
        else:
            (count,) = values
            sockets += make_unconnected_sockets(int(count))
    send_to_daemon(sockets)


if __name__ == "__main__":
    main(sys.argv[1:])
