"""Warnings, each with a code and its fixes."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from boxd.diagnostics.fixes import Fix, Mask, for_saved_server, with_fixes


class NoticeCode(StrEnum):
    """What a warning is about."""

    CALLBACK_REFUSED = "callback_refused"
    CRASH_LOOP = "crash_loop"
    DATA_BESIDE_CODE = "data_beside_code"
    DELETED = "deleted"
    DEPENDENCIES_HELD_BACK = "dependencies_held_back"
    DEPRECATED = "deprecated"
    GATE_ERROR = "gate_error"
    HOST_REFUSED = "host_refused"
    INSTALL_DUE = "install_due"
    LIMIT_REACHED = "limit_reached"
    LOGIN_ADDRESS = "login_address"
    NEEDS_NETWORK = "needs_network"
    NEEDS_PORT = "needs_port"
    NEEDS_SOFTWARE = "needs_software"
    NEEDS_TASKS = "needs_tasks"
    NEW_INDEX = "new_index"
    OPTION_IGNORED = "option_ignored"
    PATH_MISSING = "path_missing"
    PATH_NOT_MOUNTED = "path_not_mounted"
    PATH_PROTECTED = "path_protected"
    PORT_UNAVAILABLE = "port_unavailable"
    REGISTRY_STALE = "registry_stale"
    RUNS_AS_ROOT = "runs_as_root"
    RUNTIME_VERSION = "runtime_version"
    SECRET_IN_ARGS = "secret_in_args"
    SECRET_MISSING = "secret_missing"
    SERVER_FAILED = "server_failed"
    SERVER_NOT_OFFERED = "server_not_offered"
    SOFTWARE_MISSING = "software_missing"
    STOPPED_AFTER_INPUT = "stopped_after_input"
    TOOL_NAME_MISTAKEN = "tool_name_mistaken"
    TOOLS_HELD = "tools_held"
    TOO_MANY_TOOLS = "too_many_tools"
    UNENCRYPTED = "unencrypted"
    WRITE_REFUSED = "write_refused"


@dataclass(frozen=True)
class Notice:
    """A warning. `message` says what is wrong, and leaves what to do about it to `fixes`."""

    code: NoticeCode
    message: str
    fixes: tuple[Fix, ...] = ()

    @property
    def text(self) -> str:
        """All of it in words."""
        return with_fixes(self.message, self.fixes)

    def masked(self, mask: Mask) -> "Notice":
        return Notice(self.code, mask(self.message), tuple(fix.masked(mask) for fix in self.fixes))

    def for_saved_server(self, server: str) -> "Notice":
        return replace(self, fixes=for_saved_server(self.fixes, server))

    def as_json(self) -> dict[str, Any]:
        """In JSON, `message` is the whole text. A client that words the fixes itself starts from `cause`."""
        fixes = [fix.as_json() for fix in self.fixes]
        return {"code": self.code, "message": self.text, "cause": self.message, "fixes": fixes}
