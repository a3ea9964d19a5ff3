"""Allowed traffic, directly and through each door: the same bytes at both ends."""

import gzip
import http.client
import json
import random

from aiohttp import web

POLICY = """
unmatched: {write: allow}
actions:
  checked:
    match: ANY /checked/{rest...}
    rules: [{block: "has(args.forbidden)"}]
    dedupe: false
  rest: {match: "ANY /{rest...}", dedupe: false}
"""
HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding"}


def exchanges(seed):
    chance = random.Random(seed)

    def headers():
        names = ["X-A", "x-a", "X-b", "Cookie", "Set-Cookie", "Accept", "Vary", "Location"]
        values = ["1", "a, b", "", "caf\xe9", "caf\xc3\xa9", "a\tb", "x" * 9000, '"q"; p=1']
        return [(chance.choice(names), chance.choice(values)) for _ in range(chance.randrange(5))]

    for _ in range(150):
        fields = json.dumps({"n": chance.random(), "t": "é"}, indent=chance.choice([None, 3]))
        kind, body = chance.choice(
            [
                ([], None),
                ([("Content-Type", "application/json")], fields.encode()),
                ([("Content-Encoding", "gzip")], gzip.compress(fields.encode())),
                ([("content-type", "application/x-www-form-urlencoded")], b"b=%2f&a=+&a[x"),
                (
                    [("Content-Type", "image/png")],
                    b"\x89" + chance.randbytes(chance.choice([1, 200_000])),
                ),
            ]
        )
        parts = ["checked", "a%2Fb", "%7e", "~", "a;b", "", ".", "a+b", "%C3%A9", "a:b@c", "%ff"]
        target = "/" + "/".join(
            ["checked" if chance.random() < 0.5 else "x", *chance.sample(parts, 3)]
        )
        target += chance.choice(["", "?a=1&a=1", "?q=a+b%20c&flag", "?u=http://x/?y=%2f"]) * (
            not body
        )
        method = chance.choice(
            ["POST", "PUT", "PATCH"] if body else ["GET", "HEAD", "DELETE", "OPTIONS"]
        )
        status = chance.choice([200, 201, 204, 302, 404, 429] + [304] * (method == "GET"))
        content = b"" if status in (204, 304) else chance.randbytes(chance.choice([0, 5, 300_000]))
        chunked = chance.random() < 0.5
        yield (
            (method, target, kind + headers(), body, chunked),
            (status, headers(), content, not chunked),
        )


def end_to_end(headers):
    return [
        (n, v) for n, v in headers if n.lower() not in HOP_BY_HOP and "checkvalve" not in n.lower()
    ]


def test_both_ends_see_what_a_direct_call_gives(api, proxy):
    class Everywhere(dict):
        def get(self, path):
            return answer

    async def answer(request):
        api.requests[-1].body = await request.read()
        status, headers, content, chunked = wanted
        has_body = request.method != "HEAD" and status not in (204, 304)
        framing = ("Transfer-Encoding", "chunked") if chunked else ("Content-Length", len(content))
        lines = [f"HTTP/1.1 {status} As Given", "Connection: close"]
        lines += [f"{n}: {v}" for n, v in headers + [framing] * (status not in (204, 304))]
        if chunked:
            content = b"%x\r\n%s\r\n" % (len(content), content) * bool(content) + b"0\r\n\r\n"
        request.transport.write(
            "\r\n".join([*lines, "", ""]).encode("latin-1") + content * has_body
        )
        request.transport.close()
        return web.Response()

    def observe(port, prefix, method, target, headers, body, chunked):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        connection.putrequest(method, prefix + target, skip_host=True, skip_accept_encoding=True)
        framing = (
            ("Transfer-Encoding", "chunked") if chunked else ("Content-Length", len(body or ""))
        )
        for name, value in [("Host", f"127.0.0.1:{api.port}"), *headers, *[framing] * bool(body)]:
            connection.putheader(name, value)
        connection.endheaders(body, encode_chunked=bool(body) and chunked)
        response = connection.getresponse()
        got = response.status, response.reason, end_to_end(response.getheaders()), response.read()
        connection.close()
        assert len(api.requests) == 1, (method, target, got)
        (seen,) = api.requests
        api.requests.clear()
        return (seen.method, seen.target, end_to_end(seen.headers), seen.body), got

    api.handlers = Everywhere()
    for sent, wanted in exchanges(seed=1):  # noqa: B007
        direct = observe(api.port, "", *sent)
        assert observe(proxy.port("gateway"), "/shop", *sent) == direct
        assert observe(proxy.port("proxy"), api.url, *sent) == direct
