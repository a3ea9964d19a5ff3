"""Metrics, JSON logs and spans, from one server."""

import json

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from checkvalve.core.errors import CheckvalveError
from checkvalve.server.telemetry.calls import wants_spans
from tests.support.proxy import Proxy, call_id, verdict
from tests.support.upstream import Api
from tests.support.waiting import until

POLICY = """
holds: {wait: 0s}
actions:
  pay: {match: POST /pay, rules: [{hold: args.n > 10}]}
"""
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    with Api() as server:
        yield server


@pytest.fixture(scope="module")
def proxy(shared_api, collector, tmp_path_factory):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    folder, policies = tmp_path_factory.mktemp("telemetry"), {"shop": (shared_api.url, POLICY)}
    with Proxy(folder, policies, "--log-format=json", "--log-calls", **env) as server:
        yield server


def samples(proxy):
    text = proxy.admin.get("/metrics").raise_for_status().text
    return {
        (sample.name.removeprefix("checkvalve_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_need_the_token_and_no_agent_can_add_a_label(proxy, api):
    assert httpx.get(f"{proxy.about['admin']}/metrics", trust_env=False).status_code == 401
    for number in range(3):
        agent = proxy.agent(name=f"agent-{number}")
        agent.post("/pay", json={"n": 9 + number})
        agent.get(f"/things/{number}")
        agent.get(f"{proxy.about['gateway']}/api-{number}/x")
    until(lambda: samples(proxy)["open_calls",] == 0)
    found = samples(proxy)
    assert {key[1:]: value for key, value in found.items() if key[0] == "calls_total"} == {
        ("allowed", "pay", "shop"): 2,
        ("held", "pay", "shop"): 1,
        ("", "allowed", "shop"): 3,
        ("", "", "blocked"): 3,
    }
    assert found["call_duration_seconds_bucket", "+Inf", "shop"] == 6
    assert found["call_duration_seconds_sum", "shop"] > 0
    assert (found["queue_items", "hold"], found["queue_items", "unknown"]) == (1, 0)


def test_a_span_joins_the_agents_trace_and_the_request_is_unchanged(proxy, api, collector, door):
    header = f"00-{TRACE}-{PARENT}-01"
    agent = proxy.agent(door)
    call = call_id(
        agent.post("/pay?token=t0ps3cret", json={"n": 1}, headers={"Traceparent": header})
    )
    assert [pair for pair in api.writes[0].headers if "trace" in pair[0].lower()] == [
        ("Traceparent", header)
    ]

    (export,) = until(lambda: [seen for seen in collector.effects if call.encode() in seen.body])
    assert export.path == "/v1/traces" and b"t0ps3cret" not in export.body
    (spans,) = ExportTraceServiceRequest.FromString(export.body).resource_spans
    (span,) = (s for s in spans.scope_spans[0].spans if call in str(s))
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.name == "shop.pay" and span.start_time_unix_nano < span.end_time_unix_nano
    attributes = {pair.key: pair.value.string_value for pair in span.attributes}
    assert (attributes["checkvalve.verdict"], attributes["checkvalve.run"]) == (
        "allowed",
        agent.run,
    )
    service = {pair.key: pair.value.string_value for pair in spans.resource.attributes}
    assert service["service.name"] == "checkvalve"


def test_each_line_of_the_log_is_json_and_holds_no_secret(proxy, api):
    odd = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "t0ps3cret;;"}
    reply = proxy.agent().post("/pay?token=t0ps3cret", json={"n": 1}, headers=odd)
    assert verdict(reply) == "allowed"
    until(lambda: call_id(reply) in proxy.log)
    (line,) = (
        x for x in map(json.loads, proxy.log.splitlines()) if x.get("call") == call_id(reply)
    )
    assert (line["level"], line["event"], line["status"]) == ("info", "call", 200)
    assert line["url"].endswith("/pay?token=***") and "t0ps3cret" not in proxy.log


def test_spans_are_off_unless_the_standard_variables_ask_for_them():
    on = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1/v1/traces"}
    assert wants_spans(on) and wants_spans({"OTEL_TRACES_EXPORTER": "otlp"})
    assert not wants_spans({"OTEL_SERVICE_NAME": "x"})
    assert not wants_spans({**on, "OTEL_SDK_DISABLED": "true"})
    assert not wants_spans({**on, "OTEL_TRACES_EXPORTER": "none"})
    with pytest.raises(CheckvalveError, match="http/protobuf"):
        wants_spans({**on, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
