"""A Python process that has imported all of boxd, and forks a child to run each command that it is sent.

A new interpreter spends most of a short command on imports, and the tests run more than a thousand commands.
`tests.support.forking` starts this program and talks to it. It is run by its path, and imports nothing of the tests.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pkgutil
import runpy
import signal
import socket
import sys
import tempfile
import time
from multiprocessing.connection import Connection

import boxd


def import_all_of_boxd():
    for module in pkgutil.walk_packages(boxd.__path__, "boxd."):
        if module.name != "boxd.__main__":
            importlib.import_module(module.name)
    # Otherwise each child's garbage collector would visit these objects, and so copy the memory that holds them.
    gc.freeze()


def fork_for_each_request(requests):
    """Returns only in a child, with the descriptors of its request. Exits when the tests close their end."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, 1, 4)
        if not message:
            sys.exit()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def fork_and_report(connection):
    """Returns only in a child. The parent sends the child's pid, waits for it, and sends its exit status."""
    pid = os.fork()
    if pid == 0:
        return
    connection.send(pid)
    _, status = os.waitpid(pid, 0)
    with contextlib.suppress(BrokenPipeError):
        connection.send(os.waitstatus_to_exitcode(status))
    os._exit(0)


def take_on_surroundings(command, stdio):
    for number, descriptor in enumerate(stdio):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(command["cwd"])
    os.environ.clear()
    os.environ.update(command["env"])
    sys.argv[1:] = command["args"]
    # The standard library may have read TZ and TMPDIR already.
    time.tzset()
    tempfile.tempdir = None


def exit_without_freeing_objects(status):
    """Python frees every object as it exits, which in a forked child takes longer than most commands do."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def main():
    import_all_of_boxd()
    with socket.socket(fileno=int(sys.argv[1])) as requests:
        channel, *stdio = fork_for_each_request(requests)
    with Connection(channel) as connection:
        command = connection.recv()
        fork_and_report(connection)
    take_on_surroundings(command, stdio)
    try:
        runpy.run_module("boxd", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if isinstance(ending.code, int):
            # Python waits for the command's threads before it calls this.
            atexit.register(exit_without_freeing_objects, ending.code)
        raise


if __name__ == "__main__":
    main()
