"""The shapes of errors, warnings and their fixes, and of the events in a stream of progress."""

from typing import Annotated, Literal, NotRequired, Required, cast

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.diagnostics import BoxKey, Notice, NoticeCode, Phase, Step
from boxd.errors import BoxdError


class FixJson(TypedDict, total=False):
    """One thing that a user can do about an error or a warning. Its `kind` says which of the optional keys it has."""

    kind: Required[Annotated[str, about("What to do, such as `add_host`. For an unknown kind, show the `text`.")]]
    text: Required[Annotated[str, about("The fix as a sentence.")]]
    purpose: Required[Annotated[str, about("The clause that opens the `text`. It may be empty.")]]
    server: Annotated[str | None, about("The saved server that the fix is for, or null if its spec is not saved.")]
    key: Annotated[BoxKey, about("The option under `box` to change.")]
    entry: Annotated[str, about("`add_host`: the entry to add to the host list.")]
    profile: Annotated[str, about("`add_host`, `lower_limit`: the server's profile.")]
    inherited: Annotated[list[str], about("`add_host`: the profile's entries, which the spec's list must repeat.")]
    is_beyond_ceiling: Annotated[bool, about("`add_host`: whether the profile's ceilings must admit the host first.")]
    entries: Annotated[list[str], about("`give_network`: the hosts that the server is known to need.")]
    port: Annotated[int | None, about("`add_port`: the port to add to `box.ports`, or null if it is not known.")]
    address: Annotated[str, about("`open_address`: the login page. The server chose it, so never open it unasked.")]
    host: Annotated[str, about("`open_address`: the host of that address, to be shown beside it.")]
    source: Annotated[str | None, about("`add_mount`: the host path, or null if the user is to choose one.")]
    writable: Annotated[bool, about("`add_mount`: whether the mount must be writable.")]
    must_be_created: Annotated[bool, about("`add_mount`: whether the directory has to be created first.")]
    new_root: Annotated[str | None, about("`add_mount`: the mount root to allow first, if one is needed.")]
    variable: Annotated[str | None, about("`add_mount`: a NAME=VALUE that points the server at the mount.")]
    current: Annotated[float, about("`raise_limit`: the limit as it is now.")]
    ceiling: Annotated[float | None, about("`raise_limit`, `lower_limit`: the most that the profile allows, if known.")]
    value: Annotated[str | None, about("`set_option`: the value to set, or null if the user is to choose one.")]
    fields: Annotated[list[str], about("`correct_fields`: the fields at fault, as far as they are known.")]
    agent: Annotated[str | None, about("`give_server`, `log_in`: the agent that lacks the server, or the login.")]
    kept: Annotated[list[str], about("`give_server`: the servers that the agent has, and is to keep.")]
    path: Annotated[str, about("`allow_root`: the directory to add to the mount roots.")]
    name: Annotated[str, about("`set_secret`, `set_variable`: the name of the secret or of the variable.")]
    arguments: Annotated[list[str], about("`add_arguments`: the words to add to the server's command.")]
    command: Annotated[list[str], about("`add_arguments`: the server's present command, if it may be shown.")]
    packages: Annotated[str | None, about("`install_on_host`: the Debian packages to install, if they are known.")]
    candidates: Annotated[list[str], about("`name_client`: the clients that the file may belong to.")]


class ErrorJson(TypedDict):
    """A failure. Its wording may change, so a program should go by `code` and `fixes`."""

    code: Annotated[str, about("The kind of error, such as `not_found` or `install_failed`.")]
    phase: Annotated[Phase, about("The step of a server's life at which it happened.")]
    message: Annotated[str, about("The cause.")]
    hint: Annotated[str, about("What to do about it.")]
    log: Annotated[str, about("The last lines of output. It is empty for a caller who may not read logs.")]
    advice: NotRequired[Annotated[str, about("The part of `hint` that comes before the text of the `fixes`.")]]
    fixes: NotRequired[Annotated[list[FixJson], about("The fixes that boxd knows of, if there are any.")]]
    retry_after_sec: NotRequired[Annotated[int, about("With `rate_limited`, the seconds until the next call.")]]


class ErrorReply(TypedDict):
    """The request has failed."""

    error: Annotated[ErrorJson, about("Why it has failed.")]


class NoticeJson(TypedDict):
    """A warning."""

    code: Annotated[NoticeCode, about("What the warning is about.")]
    message: Annotated[str, about("The `cause`, followed by the text of each fix.")]
    cause: Annotated[str, about("What is wrong.")]
    fixes: Annotated[list[FixJson], about("What a user can do about it.")]


class RefusalJson(NoticeJson):
    """A warning that a server's gate has refused a host."""

    entry: Annotated[str | None, about("The entry of a host list that would allow it, or null if none would.")]
    time: Annotated[float, about("When it was last refused, in seconds since 1970.")]


class ProgressEventJson(TypedDict):
    """The work has come to a step."""

    event: Annotated[Literal["progress"], about("The kind of event.")]
    phase: Annotated[Phase, about("The phase that the step is part of.")]
    step: Annotated[Step, about("The step. `log_line` is a line from a pull, a build or an install.")]
    message: Annotated[str, about("The step in words, or the line.")]


class WarningEventJson(NoticeJson):
    """A warning that has come up during the work."""

    event: Annotated[Literal["warning"], about("The kind of event.")]
    phase: Annotated[Phase, about("The phase in which it came up.")]


class DoneEventJson(TypedDict):
    """The work has succeeded. This is the last event."""

    event: Annotated[Literal["done"], about("The kind of event.")]


class ErrorEventJson(TypedDict):
    """The work has failed. This is the last event."""

    event: Annotated[Literal["error"], about("The kind of event.")]
    error: Annotated[ErrorJson, about("Why it has failed.")]


EventJson = ProgressEventJson | WarningEventJson | DoneEventJson | ErrorEventJson


def error_json(error: BoxdError) -> ErrorJson:
    return cast(ErrorJson, error.as_json())


def notice_json(notice: Notice) -> NoticeJson:
    return cast(NoticeJson, notice.as_json())
