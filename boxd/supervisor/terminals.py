"""Gives a command a terminal inside its sandbox.

A backend gives a process only pipes. So a program of the sandbox makes the terminal, and no device of the host's is
ever passed in. That program is Python where the image has it, and otherwise `script`, whose terminal cannot be resized.
"""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

from pydantic import Field

from boxd.model.base import Model
from boxd.supervisor.lease import Lease

# The server may have written a .bashrc in its HOME, and it could read a history there. So the shell uses neither.
_INTERACTIVE_SHELL = """
export PS1="[$1] \\\\$ " HISTFILE=
command -v bash >/dev/null && exec bash --norc -i
exec sh -i
"""

# Its arguments are the Python program, the rows, the columns and the command. It first prints one letter, which is a
# value of TerminalKind. `script` takes its command as shell code, so each word is quoted for it.
_ON_A_TERMINAL = r"""
if python3 -I -S -c 'import os, termios; os.openpty()' 2>/dev/null; then
    printf R
    exec python3 -I -S -c "$@"
fi
if SHELL=/bin/sh script -qec true /dev/null </dev/null >/dev/null 2>&1; then
    printf F
    boxd_code="stty rows $2 cols $3; exec"
    shift 3
    for boxd_word; do
        boxd_code="$boxd_code $(printf "%s." "$boxd_word" | sed "s/'/'\\\\''/g; 1s/^/'/; \$s/.\$/'/")"
    done
    SHELL=/bin/sh exec script -qec "$boxd_code" /dev/null
fi
printf N
shift 3
exec "$@"
"""


class TerminalSize(Model):
    """The size of a terminal, in characters."""

    rows: Annotated[int, Field(ge=0, lt=2**16)]
    columns: Annotated[int, Field(ge=0, lt=2**16)]


class TerminalKind(Enum):
    """The terminal that a sandbox could make."""

    RESIZABLE = b"R"
    FIXED = b"F"
    NONE = b"N"

    def input_for_keys(self, keys: bytes) -> bytes:
        """Return what to write to the process, so that its command reads these bytes."""
        return f"keys {keys.hex()}\n".encode() if self is TerminalKind.RESIZABLE else keys

    def input_for_size(self, size: TerminalSize) -> bytes:
        """Return what to write to the process, so that its terminal gets this size."""
        return f"size {size.rows} {size.columns}\n".encode() if self is TerminalKind.RESIZABLE else b""


def interactive_shell(label: str) -> tuple[str, ...]:
    """Return the command of a shell whose prompt shows `label`."""
    return "sh", "-c", _INTERACTIVE_SHELL, "sh", label


def on_a_terminal(argv: Sequence[str], size: TerminalSize, terminal_type: str) -> tuple[str, ...]:
    """Return the command that runs `argv` on a terminal. Call `read_terminal_kind` once it has started."""
    program = Path(__file__).with_name("terminal_program.py").read_text("utf-8")
    script = f'export TERM="$1"; shift\n{_ON_A_TERMINAL}'
    return "sh", "-c", script, "sh", terminal_type, program, str(size.rows), str(size.columns), *argv


async def read_terminal_kind(lease: Lease) -> TerminalKind:
    """Wait until a command from `on_a_terminal` tells which terminal it has. One that fails before that has none."""
    assert lease.process.handle
    letter = await lease.process.handle.stdout.read(1)
    return next((kind for kind in TerminalKind if kind.value == letter), TerminalKind.NONE)
