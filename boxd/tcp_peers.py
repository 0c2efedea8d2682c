"""Finds the user at the other end of a TCP connection within this machine, from the kernel's table of sockets."""

import sys
from ipaddress import ip_address
from pathlib import Path

# The columns of /proc/net/tcp.
_LOCAL_ADDRESS = 1
_REMOTE_ADDRESS = 2
_UID = 7
_INODE = 9
_WORD_BYTES = 4


def find_peer_uid(peer: tuple[str, int], own: tuple[str, int]) -> int | None:
    """Return who owns the socket that is connected from `peer` to `own`, or None if it is not on this machine."""
    own_host, _ = own
    table = Path("/proc/self/net/tcp6" if ":" in own_host else "/proc/self/net/tcp")
    peer_address = _format_address(*peer)
    own_address = _format_address(*own)

    for line in table.read_text().splitlines():
        row = line.split()
        is_peers_socket = row[_LOCAL_ADDRESS] == peer_address and row[_REMOTE_ADDRESS] == own_address
        # A socket that its owner has closed has no inode, and is listed as root's.
        if is_peers_socket and row[_INODE] != "0":
            return int(row[_UID])
    return None


def _format_address(host: str, port: int) -> str:
    """Write an address as the table does: in hexadecimal, with each 32-bit word in the machine's byte order."""
    packed = ip_address(host).packed
    digits = ""
    for start in range(0, len(packed), _WORD_BYTES):
        word = int.from_bytes(packed[start : start + _WORD_BYTES], sys.byteorder)
        digits += f"{word:08X}"
    return f"{digits}:{port:04X}"
