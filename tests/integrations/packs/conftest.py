import pytest

from tests.support.gitea import Gitea


@pytest.fixture(scope="session")
def gitea(tmp_path_factory):
    with Gitea(tmp_path_factory.mktemp("gitea")) as server:
        yield server
