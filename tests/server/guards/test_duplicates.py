"""What tests/engine/test_duplicates.py cannot show without a real server."""

import pytest

from tests.engine import test_duplicates as in_process

POLICY = in_process.POLICY


@pytest.mark.parametrize("size", [10, 17_000_000])
def test_no_multipart_boundary_makes_a_retry_different(api, proxy, size):
    agent = proxy.agent()
    for boundary, content in [("first", b"a"), ("the-second", b"a"), ("first", b"b")]:
        body = b"--%s\r\n\r\n%s\r\n--%s--" % (boundary.encode(), content * size, boundary.encode())
        kind = {"Content-Type": f"multipart/related; boundary={boundary}"}
        agent.post("/uploads", content=body, headers=kind)
    assert len(api.effects) == 2
