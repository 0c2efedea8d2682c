"""Decides from the standard `OTEL_*` variables whether calls are traced. Only then is OpenTelemetry imported."""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from boxd.telemetry.spans import CallTracer

logger = logging.getLogger("boxd")

_EXPORTERS = {"otlp", "console"}
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


def start_tracing(variables: Mapping[str, str]) -> "CallTracer | None":
    """Return a tracer, if the variables ask for one. If it cannot be had, the log says why and the daemon goes on."""
    exporters = _wanted_exporters(variables)
    if not exporters:
        return None
    try:
        from boxd.telemetry.spans import CallTracer

        return CallTracer(exporters, variables)
    except ImportError:
        logger.warning(
            "The OTEL_* variables ask for traces, but boxd was installed without its extra `otel`, so none are sent. "
            "Install mcp-boxd[otel], and restart the daemon."
        )
    except (ValueError, OSError, RuntimeError) as error:
        logger.warning("No traces are sent, since an OTEL_* variable is not valid: %s", error)
    return None


def _wanted_exporters(variables: Mapping[str, str]) -> set[str]:
    if _first_of(variables, "OTEL_SDK_DISABLED") == "true":
        return set()
    named = _first_of(variables, "OTEL_TRACES_EXPORTER")
    if not named and _first_of(variables, *_ENDPOINT_VARIABLES):
        named = "otlp"
    exporters = {name.strip() for name in named.split(",")} - {"", "none"}

    for unknown in sorted(exporters - _EXPORTERS):
        logger.warning("OTEL_TRACES_EXPORTER: boxd has no exporter %r. It has otlp and console.", unknown)
    if "otlp" in exporters and _first_of(variables, *_PROTOCOL_VARIABLES) == "grpc":
        logger.warning(
            "No traces are sent, since boxd has no gRPC. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and give the "
            "collector's port for HTTP, which is usually 4318."
        )
        exporters.remove("otlp")
    return exporters & _EXPORTERS


def _first_of(variables: Mapping[str, str], *names: str) -> str:
    """The value of the first of these variables that is not empty, in lower case."""
    values = (variables.get(name, "").strip().lower() for name in names)
    return next(filter(None, values), "")
