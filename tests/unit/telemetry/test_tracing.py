import sys

import pytest

from boxd.telemetry.tracing import start_tracing

ASKED = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.invalid"}


@pytest.fixture(autouse=True)
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "boxd.telemetry.spans", None)


@pytest.mark.parametrize(
    "variables",
    [{}, {"OTEL_SERVICE_NAME": "x"}, ASKED | {"OTEL_SDK_DISABLED": "TRUE"}, ASKED | {"OTEL_TRACES_EXPORTER": "none"}],
)
def test_nothing_is_imported_unless_traces_are_asked_for(variables, caplog):
    assert start_tracing(variables) is None
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        (ASKED, "mcp-boxd[otel]"),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, "mcp-boxd[otel]"),
        (ASKED | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "otlp and console"),
    ],
)
def test_the_log_says_why_there_are_no_traces(variables, advice, caplog):
    assert start_tracing(variables) is None
    assert advice in caplog.text
