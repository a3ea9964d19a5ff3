"""The server's own log, on standard error. It holds no header and no body."""

import json
import logging
import traceback
from datetime import UTC, datetime
from types import TracebackType

from checkvalve.core.values import printable

ExcInfo = tuple[type[BaseException], BaseException, TracebackType | None] | tuple[None, None, None]


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Only a record's first line starts at the margin, so that no text can pass for another.
        return "\n  ".join(map(printable, super().formatMessage(record).split("\n")))

    def formatException(self, ei: ExcInfo) -> str:
        # Without the exception's text, which may quote a request, secrets and all.
        kind, _, trace = ei
        return "".join(traceback.format_tb(trace)) + (kind.__name__ if kind else "")


class _JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    text = _Formatter("%(asctime)s checkvalve: %(message)s")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("checkvalve").setLevel(logging.INFO)
    # Their warnings quote malformed requests.
    logging.getLogger("mitmproxy").setLevel(logging.CRITICAL)
    logging.getLogger("aiohttp.server").addFilter(_is_no_client_fault)


def _is_no_client_fault(record: logging.LogRecord) -> bool:
    kind = record.exc_info[0] if record.exc_info else None
    return not (
        kind and (issubclass(kind, ConnectionError) or "http_exceptions" in kind.__module__)
    )
