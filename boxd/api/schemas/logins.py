"""The replies of the routes for logins."""

from typing import Annotated

from typing_extensions import TypedDict

from boxd.api.schemas import about
from boxd.logins import LoginState


class LoginJson(TypedDict):
    """One login to a remote server, as far as boxd knows without asking that server. It has no token."""

    server: Annotated[str, about("The server's name.")]
    agent: Annotated[str | None, about("Whose login it is. Null for that of the callers that are no agent.")]
    state: Annotated[LoginState, about("It is `none` if the server is not known to take a login.")]
    scopes: Annotated[list[str], about("The scopes that were granted.")]
    wanted_scopes: Annotated[list[str], about("Those that the server has asked for since. The next login adds them.")]
    redirect_uri: Annotated[str | None, about("Where the client is registered to come back to, if that is fixed.")]


class LoginsReply(TypedDict):
    """The logins to saved servers that the caller may see."""

    logins: Annotated[list[LoginJson], about("The logins, in the order of their servers' and their agents' names.")]


class PendingLoginJson(TypedDict):
    """A login that has been started."""

    id: Annotated[str, about("Names it in the routes under /v1/logins.")]
    server: Annotated[str, about("The server's name.")]
    agent: Annotated[str | None, about("Whose login it is to be.")]
    url: Annotated[str, about("The address to send the person to.")]
    redirect_uri: Annotated[str, about("The address that their browser comes back to.")]
    state: Annotated[str, about("The `state` that is then in the query.")]
    expires_at: Annotated[float, about("When it is too late, in seconds since 1970.")]
    done: Annotated[bool, about("Whether it has succeeded.")]


class LogoutReply(TypedDict):
    """What came of a logout."""

    was_signed_in: Annotated[bool, about("Whether there was a login. boxd has deleted its tokens.")]
    was_revoked: Annotated[bool, about("Whether the authorization server has confirmed that they are revoked.")]
