"""Valid requests for each operation of a description, as JSON lines: the input of `drafts`.

    python tests/benchmarks/generated_requests.py DESCRIPTION > requests.jsonl

It needs schemathesis, imports nothing of Checkvalve, and sends nothing.
"""

import argparse
import base64
import json
import signal
import sys

import hypothesis
import requests
import schemathesis


class TooSlow(KeyboardInterrupt):
    """Hypothesis would catch any other exception, and try again."""


def give_up(*_):
    raise TooSlow


def cases(operation, count, seconds):
    found = []

    @hypothesis.seed(1)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(schemathesis.GenerationMode.POSITIVE))
    def collect(case):
        found.append(case)

    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        collect()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except (TooSlow, Exception) as error:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        print(f"{operation.label}: {type(error).__name__} after {len(found)}", file=sys.stderr)
    return found


def line(operation, case):
    # Random ids, such as `..`, would test the reading of paths, and not the draft.
    case.path_parameters = dict.fromkeys(case.path_parameters or (), "17")
    # For */* it would label JSON as a picture, say. A client says what it sends.
    if any(body.media_type == "*/*" for body in operation.body) and case.media_type:
        case.media_type = "application/json"
    given = case.as_transport_kwargs(base_url="http://127.0.0.1")
    parts = {k: given.get(k) for k in ("method", "url", "params", "data", "json", "files")}
    label = {k: v for k, v in given["headers"].items() if k.lower() == "content-type"}
    request = requests.Request(**parts, headers=label).prepare()
    body = request.body.encode() if isinstance(request.body, str) else request.body or b""
    return {
        "operation": operation.label,
        "method": request.method,
        "target": request.path_url,
        "type": request.headers.get("Content-Type", ""),
        "body": base64.b64encode(body).decode(),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("description")
    parser.add_argument("--each", type=int, default=4, help="requests for each operation")
    parser.add_argument("--every", type=int, default=1, help="take only every nth operation")
    parser.add_argument("--seconds", type=float, default=3, help="of CPU, for each operation")
    parser.add_argument("--methods", default="get,head,post,put,patch,delete")
    options = parser.parse_args()
    signal.signal(signal.SIGVTALRM, give_up)
    schema = schemathesis.openapi.from_path(options.description)
    schema.config.generation.update(allow_x00=False, with_security_parameters=False)
    methods = options.methods.split(",")
    named = [(p, m) for p, item in schema.raw_schema["paths"].items() for m in item if m in methods]
    # Hypothesis builds its tables on first use, which the timer must not cut short.
    hypothesis.find(hypothesis.strategies.text(), lambda text: len(text) > 3)
    for path, method in named[:: options.every]:
        operation = schema[path][method]
        for case in cases(operation, options.each, options.seconds):
            print(json.dumps(line(operation, case)), flush=True)


if __name__ == "__main__":
    main()
