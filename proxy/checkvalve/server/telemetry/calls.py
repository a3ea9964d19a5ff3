"""A log line and an OpenTelemetry span for each call. Both are made once it is over."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import Any

from checkvalve import __version__
from checkvalve.core.errors import CheckvalveError
from checkvalve.engine.observing import Handled

log = logging.getLogger(__name__)

_LAST_EXPORT = 2.0  # a collector that is down must not hold a stop up
_ERRORS = ("unavailable", "unknown", "unverified")


def _facts(call: Handled) -> dict[str, Any]:
    facts: dict[str, Any] = {"verdict": call.verdict or "none"}
    if record := call.record:
        facts |= {name: getattr(record, name) for name in ("api", "action", "agent", "run")}
        facts["call"] = record.id
    return {name: value for name, value in facts.items() if value}


def log_call(call: Handled) -> None:
    seconds = round(call.ended - call.started, 6)
    fields = {"event": "call", **_facts(call), "status": call.status, "seconds": seconds}
    what = "a request"
    if record := call.record:
        fields |= {"method": record.method, "url": record.url}
        what = f"{record.id} by {record.agent}: {record.method} {record.url}"
    answer = fields["verdict"], call.status, seconds
    log.info("%s: %s %s in %.3fs", what, *answer, extra={"fields": fields})


def wants_spans(environ: Mapping[str, str] = os.environ) -> bool:
    """By the standard variables. Raises if they ask for what cannot be done."""

    def setting(name: str) -> str:
        specific = environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "")
        return specific or environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    exporters = environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or exporters == ["none"]:
        return False
    if not (exporters or setting("ENDPOINT")):
        return False
    if "otlp" not in (exporters or ["otlp"]) or setting("PROTOCOL") not in ("", "http/protobuf"):
        raise CheckvalveError("the only exporter is otlp, with the protocol http/protobuf")
    return True


class Spans:
    def __init__(self) -> None:
        try:
            from opentelemetry import trace
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import OTELResourceDetector, Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError:
            raise CheckvalveError("install checkvalve[otel]") from None
        own = {"service.name": "checkvalve", "service.version": __version__}
        try:
            resource = Resource.create(own).merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except ValueError:
            raise CheckvalveError("an OTEL_ variable has a value that is not valid") from None
        self._tracer = self._provider.get_tracer("checkvalve", __version__)
        self._parent_of = TraceContextTextMapPropagator().extract
        self._kind, self._error = trace.SpanKind.SERVER, trace.StatusCode.ERROR
        logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # it quotes bad headers

    def __call__(self, call: Handled) -> None:
        name, record = "request", call.record
        attributes = {f"checkvalve.{key}": value for key, value in _facts(call).items()}
        if call.status:
            attributes["http.response.status_code"] = call.status
        if record:
            name = f"{record.api}.{record.action}" if record.action else record.api
            url = record.url.encode(errors="backslashreplace").decode()  # protobuf needs UTF-8
            attributes |= {"http.request.method": record.method, "url.full": url}
        parent = self._parent_of(call.headers)
        span = self._tracer.start_span(
            name, parent, self._kind, attributes, start_time=int(call.started * 1e9)
        )
        if call.status >= 500 or call.verdict in _ERRORS:
            span.set_status(self._error)
        span.end(int(max(call.started, call.ended) * 1e9))

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_LAST_EXPORT)
