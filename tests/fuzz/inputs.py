"""From the fuzzer's bytes to what a target takes."""

from checkvalve.core.http import Bounds, Headers, Reply

BOUNDS = Bounds(size=64 * 1024, depth=20)


def http_message(text):
    """The first line, headers and body, with only such headers as an HTTP server lets through."""
    head, _, body = text.partition(b"\n\n")
    first, *lines = head.translate(None, b"\0\r").decode(errors="surrogateescape").split("\n")
    pairs = [line.partition(": ")[::2] for line in lines]
    return first, Headers(pair for pair in pairs if pair[0].isascii() and pair[0]), body


def http_reply(text):
    status, headers, body = http_message(text)
    is_status = len(status) == 3 and status.isascii() and status.isdigit()
    return Reply(int(status) if is_status else 200, headers, body)


def cut(data):
    """All but the first byte, whole and in pieces of the size that this byte gives."""
    size, data = data[0] % 9 + 1 if data else 1, data[1:]
    return data, [data[at : at + size] for at in range(0, len(data), size)]


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)
