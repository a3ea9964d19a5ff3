import textwrap

import pytest
from click.testing import CliRunner

from checkvalve.cli import cli
from checkvalve.core.errors import CheckvalveError


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))

    return write


@pytest.fixture
def command():
    """The CLI in this process. An error that is meant for the user is raised."""

    def command(*args, stdin=None):
        result = CliRunner().invoke(cli, list(map(str, args)), input=stdin)
        if result.exception and not isinstance(result.exception, SystemExit):
            raise result.exception
        return result

    return command


@pytest.fixture
def refused(command):
    def refused(*args):
        with pytest.raises(CheckvalveError) as caught:
            command(*args)
        return str(caught.value)

    return refused
