"""Checks a daemon's replies against its own OpenAPI document."""

import copy
import json

import jsonschema
from starlette.routing import compile_path


def operations(document):
    """Each operation of the document, by its method and its path."""
    return {
        (method.upper(), path): operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }


class CheckedClient:
    """Makes requests, and fails unless each reply is as the document says, with no key that the document lacks."""

    def __init__(self, daemon):
        document = daemon.request("GET", "/openapi.json")
        self.operations = operations(document)
        self.succeeded = set()
        self._http = daemon.http
        self._components = copy.deepcopy(document["components"])
        for schema in self._components["schemas"].values():
            jsonschema.Draft202012Validator.check_schema(schema)
            if "properties" in schema:
                schema.setdefault("additionalProperties", False)

    def request(self, method, url, body=None, *, status=200, http=None, headers=None):
        """The JSON of the reply, or a list with that of each line."""
        sent = {"content": body} if isinstance(body, bytes) else {"json": body}
        reply = (http or self._http).request(method, url, headers=headers, **sent)
        assert reply.status_code == status, reply.text
        content = self._described_content(reply)
        if not reply.content:
            assert content is None
            return None

        media_type = reply.headers["content-type"].partition(";")[0]
        schema = content[media_type]["schema"]
        if media_type == "application/x-ndjson":
            return [self.validate(json.loads(line), schema) for line in reply.text.splitlines()]
        return self.validate(reply.json() if media_type == "application/json" else reply.text, schema)

    def first_line(self, url):
        """The first line of a stream that does not end."""
        with self._http.stream("GET", url) as reply:
            schema = self._described_content(reply)[reply.headers["content-type"]]["schema"]
            return self.validate(json.loads(next(reply.iter_lines())), schema)

    def validate(self, value, schema):
        jsonschema.Draft202012Validator(schema | {"components": self._components}).validate(value)
        return value

    def _described_content(self, reply):
        request = reply.request
        (key,) = [
            (method, path)
            for method, path in self.operations
            if method == request.method and compile_path(path)[0].match(request.url.path)
        ]
        responses = self.operations[key]["responses"]
        if reply.is_error:
            status_range = f"{reply.status_code // 100}XX"
            return responses.get(status_range, responses["default"])["content"]
        self.succeeded.add(key)
        return responses[str(reply.status_code)].get("content")
