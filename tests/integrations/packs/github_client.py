import github
import pytest

from tests.integrations.packs.serving import named_call


def pygithub(proxy, url, token, monkeypatch, **options):
    """Through the proxy port, as PyGithub follows the URLs in replies."""
    monkeypatch.setenv("http_proxy", proxy.about["proxy"])
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    pauses = {"seconds_between_requests": 0, "seconds_between_writes": 0}
    return github.Github(base_url=url, auth=github.Auth.Token(token), **pauses, **options)


def refused(verdict, call, *args, **options):
    """The text of the exception, which must have this verdict."""
    with pytest.raises(github.GithubException) as caught:
        call(*args, **options)
    named_call(caught.value, verdict)
    return str(caught.value)
