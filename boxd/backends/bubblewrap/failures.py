"""Explains why bubblewrap cannot make a sandbox on this machine, and what to change."""

import os
from dataclasses import dataclass
from pathlib import Path

from boxd.errors import BackendUnavailableError


@dataclass(frozen=True)
class _Sysctl:
    """A setting of the kernel that can forbid user namespaces to users other than root."""

    name: str
    forbidding_value: str
    allowing_value: str
    # The words that the advice begins with.
    remedy: str = "Allow"

    def forbids(self) -> bool:
        """Return whether this machine has the setting, and has it at the forbidding value."""
        try:
            return Path("/proc/sys", self.name.replace(".", "/")).read_text().strip() == self.forbidding_value
        except OSError:
            return False


_SYSCTLS = (
    _Sysctl("user.max_user_namespaces", "0", "15000"),
    _Sysctl("kernel.unprivileged_userns_clone", "0", "1"),
    _Sysctl(
        "kernel.apparmor_restrict_unprivileged_userns",
        "1",
        "0",
        remedy="Load an AppArmor profile that lets bwrap use them (bwrap-userns-restrict), or allow",
    ),
)


def explain_failed_trial(output: str) -> BackendUnavailableError:
    """Return the error for a trial sandbox that did not start, given what bwrap printed."""
    if "max_*_namespaces" in output:
        return BackendUnavailableError(
            "User namespaces are forbidden here or used up (user.max_user_namespaces), and bubblewrap needs them.",
            "Allow them with `sudo sysctl -w user.max_user_namespaces=15000`, and keep that in /etc/sysctl.d. "
            "Or use Docker.",
            log=output,
        )

    for sysctl in _SYSCTLS:
        if os.geteuid() != 0 and sysctl.forbids():
            return BackendUnavailableError(
                f"User namespaces are forbidden here ({sysctl.name} is {sysctl.forbidding_value}), "
                "and bubblewrap needs them.",
                f"{sysctl.remedy} them with `sudo sysctl -w {sysctl.name}={sysctl.allowing_value}`, "
                "and keep that in /etc/sysctl.d. Or use Docker.",
                log=output,
            )

    last_line = output.rpartition("\n")[2]
    return BackendUnavailableError(
        f"bubblewrap cannot make a sandbox here: {last_line or 'it gave no reason'}",
        "It needs bubblewrap 0.5 or later, user namespaces, and as root `setpriv` (util-linux). "
        "A container or a hardened unit that forbids namespaces must allow them. Or use Docker.",
    )
