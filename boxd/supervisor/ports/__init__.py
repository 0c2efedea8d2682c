"""Offers the `box.ports` of running processes on the host's loopback, so that a login's callback reaches them.

host_ports.py   the ports that are offered, and the life of each connection
listener.py     the sockets of one port on the host
routing.py      which process gets a connection
"""

from boxd.supervisor.ports.host_ports import HostPorts
from boxd.supervisor.ports.routing import PortHolder

__all__ = ["HostPorts", "PortHolder"]
