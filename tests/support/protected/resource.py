"""An MCP server on Streamable HTTP, in either version of the protocol, that wants a token of its issuer's."""

import json

from tests.support.protected.web import Answer, Origin

# The scope that each tool needs. Everything else needs `read`, which is all that the server advertises.
TOOL_SCOPES = {"whoami": "read", "write": "write"}
_METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"
_MODERN = "2026-07-28"


class ProtectedServer(Origin):
    """Both its tools answer with JSON that gives the token's `user`, `client` and `scopes`."""

    def __init__(self, issuer):
        super().__init__()
        self.issuer = issuer
        self.url = f"{self.origin}/mcp"
        issuer.resources.add(self.url)

    def answer(self, request):
        if request.path == _METADATA_PATH:
            servers = [self.issuer.origin]
            return Answer(200, {"resource": self.url, "authorization_servers": servers, "scopes_supported": ["read"]})
        if request.path != "/mcp":
            return Answer(404)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        consent = self.issuer.consent_for(token)
        if consent is None or consent.resource != self.url:
            return self._challenge(401, "read", "invalid_token" if token else None)
        if request.method != "POST":
            return Answer(405)
        message = json.loads(request.body)
        if "id" not in message or "method" not in message:
            return Answer(202)
        params = message.get("params") or {}
        needed = TOOL_SCOPES.get(params.get("name"), "read")
        if needed not in consent.scopes:
            return self._challenge(403, needed, "insufficient_scope")
        return Answer(200, {"jsonrpc": "2.0", "id": message["id"]} | _outcome(message["method"], params, consent))

    def _challenge(self, status, scope, error):
        challenge = f'Bearer resource_metadata="{self.origin}{_METADATA_PATH}", scope="{scope}"'
        if error:
            challenge += f', error="{error}"'
        return Answer(status, {"error": error or "unauthorized"}, {"WWW-Authenticate": challenge})


def _outcome(method, params, consent):
    is_modern = "io.modelcontextprotocol/protocolVersion" in params.get("_meta", {})
    caching = {"ttlMs": 0, "cacheScope": "private"} if is_modern else {}
    match method:
        case "initialize":
            about = {"name": "protected", "version": "1"}
            result = {"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
        case "server/discover":
            result = {"supportedVersions": [_MODERN], "capabilities": {"tools": {}}} | caching
        case "ping":
            result = {}
        case "tools/list":
            result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOL_SCOPES]} | caching
        case "tools/call" if params["name"] in TOOL_SCOPES:
            who = {"user": consent.user, "client": consent.client_id, "scopes": sorted(consent.scopes)}
            result = {"content": [{"type": "text", "text": json.dumps(who)}]}
        case _:
            return {"error": {"code": -32601, "message": "no such method or tool"}}
    return {"result": result | ({"resultType": "complete"} if is_modern else {})}
