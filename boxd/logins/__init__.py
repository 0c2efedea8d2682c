"""Signs in to remote servers with OAuth, and keeps a login of its own for each agent.

| Module           | Has                                                                      |
|------------------|--------------------------------------------------------------------------|
| `logins`         | `Logins`, which starts, finishes, describes and ends them                |
| `pending`        | The logins that wait for a person                                        |
| `request_tokens` | The token for each request of a connection                               |
| `keeper`         | Every write of a login, and the change that it publishes                 |
| `clients`        | What the clients of all logins have in common                            |
| `certificates`   | The machine's certificates, which connections to the servers use too     |
| `target`         | What a login is to, and for whom                                         |
| `redirects`      | Where a browser comes back to                                            |
| `sdk`            | All that needs MCP's SDK. It is loaded when a server first asks for that |
"""

from boxd.logins.certificates import TrustedCertificates
from boxd.logins.logins import Logins, LoginState, LoginStatus, LogoutResult
from boxd.logins.pending import PendingLogin
from boxd.logins.request_tokens import RequestTokens

__all__ = [
    "LoginState",
    "LoginStatus",
    "Logins",
    "LogoutResult",
    "PendingLogin",
    "RequestTokens",
    "TrustedCertificates",
]
