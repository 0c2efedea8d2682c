"""Runs a command on a new terminal, and connects that terminal to this program's stdin and stdout.

The daemon never imports this file. It passes the text to a sandbox's `python3 -c`, which may be an old Python.

The arguments are the rows, the columns and the command. Each line of stdin is `keys HEX` or `size ROWS COLUMNS`.
"""

import fcntl
import os
import select
import signal
import struct
import sys
import termios

STDIN = 0
READ_BYTES = 65536


def set_size(terminal: int, rows: int, columns: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def become(argv: "list[str]") -> None:
    # Python ignores these signals, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def show_output(terminal: int) -> bool:
    """Copy what the terminal has to stdout, and tell whether it had anything."""
    try:
        output = os.read(terminal, READ_BYTES)
    except OSError:
        return False
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()
    return bool(output)


def obey(line: bytes, terminal: int) -> bytes:
    """Carry out one line of stdin, and return the keys that it has for the terminal."""
    order, *values = line.decode().split()
    if order == "size":
        set_size(terminal, int(values[0]), int(values[1]))
        return b""
    return bytes.fromhex("".join(values))


def carry(terminal: int, command: int) -> int:
    """Carry the traffic until the command has exited or stdin has ended, and return the command's wait status."""
    signals, signal_writer = os.pipe()
    os.set_blocking(signal_writer, False)
    signal.set_wakeup_fd(signal_writer)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)

    unfinished_line = b""
    keys = b""
    while True:
        exited, status = os.waitpid(command, os.WNOHANG)
        if exited:
            return status
        sources = [signals, terminal] if keys else [signals, terminal, STDIN]
        readable, writable, _ = select.select(sources, [terminal] if keys else [], [])
        if signals in readable:
            os.read(signals, READ_BYTES)
        if terminal in readable:
            show_output(terminal)
        if writable:
            keys = keys[os.write(terminal, keys) :]
        if STDIN in readable:
            data = os.read(STDIN, READ_BYTES)
            if not data:
                return signal.SIGHUP
            *lines, unfinished_line = (unfinished_line + data).split(b"\n")
            keys += b"".join(obey(line, terminal) for line in lines)


def main() -> None:
    # This process keeps the command's end open too, so that reading never fails while the command runs.
    terminal, commands_end = os.openpty()
    set_size(terminal, int(sys.argv[1]), int(sys.argv[2]))
    command = os.fork()
    if command == 0:
        os.setsid()
        fcntl.ioctl(commands_end, termios.TIOCSCTTY, 0)
        for descriptor in range(3):
            os.dup2(commands_end, descriptor)
        become(sys.argv[3:])

    os.set_blocking(terminal, False)
    status = carry(terminal, command)
    while show_output(terminal):
        pass
    sys.exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))


if __name__ == "__main__":
    main()
