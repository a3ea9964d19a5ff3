import contextlib
from unittest.mock import MagicMock

from checkvalve.home import Home
from checkvalve.launch import on_demand


def test_a_command_waits_for_a_server_that_is_stopping_and_starts_it_again(tmp_path, monkeypatch):
    """`mcp run` leaves its server in that state."""
    monkeypatch.setenv("CHECKVALVE_HOME", str(tmp_path))
    monkeypatch.delenv("CHECKVALVE_ADMIN_URL", raising=False)
    Home().last_settings.write_text("{}")
    old, new, steps = MagicMock(), MagicMock(), []
    old.get.return_value = {"stopping": True, "pid": 1}
    new.get.return_value = {"stopping": False, "pid": 2}
    new.attached = contextlib.nullcontext
    monkeypatch.setattr(on_demand.AdminClient, "find", lambda: old)
    monkeypatch.setattr(on_demand, "wait_until_stopped", lambda home, pid: steps.append(pid))
    monkeypatch.setattr(on_demand, "start_server", lambda *_: steps.append("start") or new)
    with on_demand.some_server() as admin:
        assert (admin, steps) == (new, [1, "start"])
