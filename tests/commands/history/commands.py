"""Runs commands in this process, which saves each of them Python's start."""

import contextlib
import io
import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

from checkvalve.cli import main
from tests.support.proxy import clean_environment


def command(home, *args, **env):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.dict(os.environ, clean_environment(home, **env), clear=True),
        mock.patch.object(sys, "argv", ["checkvalve", *map(str, args)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def reported(home, *args, **env):
    result = command(home, *args, "--json", **env)
    assert result.status == 0, result.err
    return json.loads(result.out)


def exported(home, *args):
    result = command(home, "log", "export", *args)
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]
