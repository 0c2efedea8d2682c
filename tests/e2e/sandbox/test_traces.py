"""A caller's trace context reaches the server on every route, and each call is a span."""

import contextlib
import json
import secrets

import pytest

from tests.support.collector import running_collector
from tests.support.harness import PROBE
from tests.support.routes import Http, Socket, merged
from tests.support.stage import said, serving

pytestmark = pytest.mark.backend_independent

CALLERS_SPAN = "b" * 16
KEYS = ("traceparent", "tracestate", "baggage")
ARGUMENTS = {"text": "private-argument"}
# The probe, with a tool that answers with what the server has been given.
TELLING = PROBE.read_text().replace('arguments["text"]', 'json.dumps([params.get("_meta", {}), list(os.environ)])')


def new_context():
    return {"traceparent": f"00-{secrets.token_hex(16)}-{CALLERS_SPAN}-01", "tracestate": "a=1", "baggage": "user=7"}


def add_teller(daemon, **spec):
    box = {"host_path": str(daemon.project({"teller.py": TELLING.encode()}))}
    return daemon.add({"command": "python3", "args": ["teller.py"], "box": box, **spec})


def context_in(result):
    meta, variables = json.loads(result["content"][0]["text"])
    assert [name for name in variables if name.startswith("OTEL_")] == []
    return {key: meta[key] for key in KEYS if key in meta}


def call_with_meta(route, context):
    message = route.request("tools/call", {"name": f"{route.prefix}say", "arguments": ARGUMENTS})
    message["params"]["_meta"] = message["params"].get("_meta", {}) | context
    return route.exchange(message)["result"]


def call_with_headers(route, context):
    usual = route.headers
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(route, "headers", lambda message: usual(message) | context)
        return route.call("say", **ARGUMENTS)["result"]


def ways_to_call(daemon, own, shared):
    """Each way to make a call with a context, as a function that gives the call's result."""
    for name in (own, shared):
        with contextlib.closing(Socket(daemon, name).greet()) as route:
            yield lambda context, route=route: call_with_meta(route, context)

    for era in ("legacy", "modern"):
        for route in (Http(daemon, f"/v1/servers/{shared}/mcp", era), merged(daemon, shared, era)):
            with contextlib.closing(route.greet()):
                yield lambda context, route=route: call_with_meta(route, context)
                yield lambda context, route=route: call_with_headers(route, context)

    call = {"name": f"mcp__{shared}__say", "arguments": ARGUMENTS}
    yield lambda context: daemon.http.post("/v1/tools/call", json=call, headers=context).json()
    yield lambda context: daemon.request("POST", "/v1/tools/call", call | {"_meta": context})


def test_without_traces_a_context_is_passed_on_as_it_is_unless_it_is_malformed(daemon):
    for call in ways_to_call(daemon, add_teller(daemon), add_teller(daemon, sharing="shared")):
        context = new_context()
        assert context_in(call(context)) == context
        assert context_in(call(context | {"traceparent": "00-nonsense"})) == {"baggage": "user=7"}
        assert context_in(call({})) == {}


def test_a_long_message_has_its_context_passed_on_too(daemon, monkeypatch):
    monkeypatch.setitem(ARGUMENTS, "padding", "x" * 300_000)
    for call in ways_to_call(daemon, add_teller(daemon), add_teller(daemon, sharing="shared")):
        context = new_context()
        del context["tracestate"]
        assert context_in(call(context | {"tracestate": "nonsense"})) == context


@pytest.mark.integration
def test_a_remote_server_gets_the_context_as_headers(daemon):
    with serving(PROBE.with_name("far.py"), "streamable") as url:
        name = daemon.add({"url": url, "headers": {"Authorization": "Bearer good-key"}})
        context = new_context()
        result = daemon.http.post("/v1/tools/call", json={"name": f"mcp__{name}__sent"}, headers=context).json()
    assert said(result).items() >= context.items()


def test_each_call_is_a_span_between_the_callers_and_the_servers(start_daemon):
    with running_collector() as collector:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=k"}
        daemon = start_daemon(env=variables | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"})
        shared = add_teller(daemon, sharing="shared")
        parents_of_servers = []
        for call in ways_to_call(daemon, add_teller(daemon), shared):
            context = new_context()
            received = context_in(call(context))
            assert received | {"traceparent": context["traceparent"]} == context
            assert received["traceparent"].split("-")[1] == context["traceparent"].split("-")[1]
            parents_of_servers.append(received["traceparent"])

        daemon.request("PUT", "/v1/agents/bot", {"servers": {shared: {}}})
        for name in (f"mcp__{shared}__say", "unknown"):
            failing = {"name": name, "arguments": ARGUMENTS | {"fail": True}}
            daemon.http.post("/v1/tools/call?agent=bot", json=failing, headers=new_context())
        assert daemon.metrics()[f"boxd_calls_total bot error {shared}"] == 1
        daemon.stop()

    *good, failed, unknown = collector.spans()
    assert [f"00-{span['trace']}-{span['id']}-01" for span in good] == parents_of_servers
    assert {span["parent"] for span in collector.spans()} == {CALLERS_SPAN}
    assert {(span["name"], span["service.name"], span["boxd.outcome"]) for span in good} == {
        ("tools/call say", "boxd", "ok")
    }
    assert (failed["boxd.server"], failed["boxd.agent"], failed["error.type"]) == (shared, "bot", "tool_error")
    assert (unknown["name"], unknown["error.type"]) == ("tools/call", "not_found")
    assert collector.keys == {"k"}
    assert b"private-argument" not in b"".join(collector.bodies)
