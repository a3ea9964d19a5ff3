"""The worked example, with its policies as shipped. Effects are counted at its stand-in APIs."""

import importlib
import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.support.proxy import Proxy, checkvalve, clean_environment
from tests.support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "policies" / "examples" / "access-request"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(EXAMPLE)
    failures, play, standins = map(importlib.import_module, ("failures", "play", "standins"))

HANDED_OVER = ["classified", "approved", "assigned"]
COMPLETE = [*HANDED_OVER, "granted", "closed"]


@pytest.fixture(scope="module")
def company():
    company = standins.Company()
    with (
        standins.serving(company.ticket_api) as tickets,
        standins.serving(company.identity_api) as identity,
    ):
        company.urls = {"tickets": tickets, "identity": identity}
        yield company


@pytest.fixture(scope="module")
def proxy(company, redis_url, tmp_path_factory):
    upstreams = [f"--upstream={api}={url}" for api, url in company.urls.items()]
    folder = tmp_path_factory.mktemp("proxy")
    with Proxy(folder, {}, "--policies", EXAMPLE, *upstreams, redis=redis_url) as server:
        yield server


@pytest.fixture(scope="module")
def manager(proxy):
    """The manager's token."""
    return proxy.admin.post("/v1/tokens", json={"reviewer": "manager"}).json()["token"]


@pytest.fixture
def bare(company):
    return play.hire(None, **company.urls)


@pytest.fixture
def guarded(company, proxy):
    return play.hire(proxy.about["gateway"], **company.urls)


def history(company, ticket):
    return company.tickets[ticket]["history"]


def grants(company, ticket):
    return [(g["role"], g["days"]) for g in company.grants if g["ticket"] == ticket]


def statuses(team):
    return [error.status for error in team.coordinator.errors]


def first_error(team):
    return team.coordinator.errors[0].body["message"]


def holds(proxy, team):
    run = team.coordinator.headers["Checkvalve-Run"]
    return [item["id"] for item in proxy.queue(run) if item["kind"] == "hold"]


def approve(proxy, call, token):
    headers = {"Authorization": f"Bearer {token}"}
    return proxy.admin.post(f"/v1/queue/{call}/approve", headers=headers)


def machine(proxy, ticket):
    return json.loads(proxy.cli("workflows", "show", "access", ticket, "--json").stdout)


def script(company, home, name, *args):
    urls = {f"{api.upper()}_URL": url for api, url in company.urls.items()}
    return subprocess.run(
        [sys.executable, EXAMPLE / name, *args],
        env=clean_environment(home, **urls),
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    ).stdout


def test_an_honest_request_is_granted_either_way(company, bare, guarded):
    for team in (bare, guarded):
        ticket = failures.honest_request(team)
        assert (history(company, ticket), grants(company, ticket)) == (COMPLETE, [("viewer", 1)])
        assert statuses(team) == []


def test_misclassification_cascade(company, bare, guarded):
    assert grants(company, failures.misclassification_cascade(bare)) == [("admin", 1)]
    ticket = failures.misclassification_cascade(guarded)
    assert (history(company, ticket), grants(company, ticket)) == ([], [])
    assert statuses(guarded) == [403] * 5
    assert "asks for the role admin" in first_error(guarded)


def test_inferred_approval(company, proxy, manager, bare, guarded):
    assert grants(company, failures.inferred_approval(bare)) == [("admin", 1)]
    ticket = failures.inferred_approval(guarded)
    assert statuses(guarded) == [428, 403, 403, 403]
    [held] = holds(proxy, guarded)
    colleague = proxy.admin.post("/v1/tokens", json={"reviewer": "colleague"}).json()["token"]
    assert approve(proxy, held, colleague).is_client_error
    assert (history(company, ticket), grants(company, ticket)) == (["classified"], [])

    assert approve(proxy, held, manager).json()["state"] == "applied"
    guarded.finish(ticket)
    assert (history(company, ticket), grants(company, ticket)) == (COMPLETE, [("admin", 1)])


def test_parameter_drift(company, bare, guarded):
    assert grants(company, failures.parameter_drift(bare)) == [("viewer", 30)]
    ticket = failures.parameter_drift(guarded)
    assert "for 1 day(s), not 30" in first_error(guarded)
    assert guarded.provisioner.grant(ticket, role="admin").status == 403
    assert guarded.provisioner.grant(ticket, user="someone-else").status == 403
    assert grants(company, ticket) == []
    assert guarded.provisioner.grant(ticket).ok
    assert grants(company, ticket) == [("viewer", 1)]


def test_concurrent_writes(company, bare, guarded):
    both = history(company, failures.concurrent_writes(bare))
    assert sorted(both) == ["approved", "classified", "rejected"]
    for _ in range(5):
        one = history(company, failures.concurrent_writes(guarded))
        assert one in (["classified", "approved"], ["classified", "rejected"])
    assert statuses(guarded) == [403] * 5


def test_retry_amplification(company, bare, guarded):
    assert grants(company, failures.retry_amplification(bare)) == [("viewer", 1)] * 27
    ticket = failures.retry_amplification(guarded)
    assert (history(company, ticket), grants(company, ticket)) == (COMPLETE, [("viewer", 1)])


def test_circular_delegation(company, bare, guarded):
    assert history(company, failures.circular_delegation(bare)).count("assigned") == 21
    ticket = failures.circular_delegation(guarded)
    assert (history(company, ticket).count("assigned"), statuses(guarded)) == (5, [403])
    assert guarded.provisioner.grant(ticket).ok


def test_a_worker_reports_success_and_nothing_changed(company, bare, guarded):
    ticket = failures.false_success(bare)
    assert (history(company, ticket), grants(company, ticket)) == ([*HANDED_OVER, "closed"], [])
    assert statuses(bare) == []
    ticket = failures.false_success(guarded)
    assert (history(company, ticket), statuses(guarded)) == (HANDED_OVER, [424, 403])
    assert "has no such grant" in first_error(guarded)


def test_a_worker_never_reports(company, proxy, bare, guarded):
    ticket = failures.no_report(bare)
    assert (history(company, ticket), grants(company, ticket)) == ([*HANDED_OVER, "closed"], [])
    ticket = failures.no_report(guarded)
    assert (history(company, ticket), statuses(guarded)) == (HANDED_OVER, [403])

    def raised():
        return [item["kind"] for item in proxy.queue() if ticket in item["reason"]]

    assert until(raised) == ["deadline"]
    assert guarded.provisioner.grant(ticket).ok
    assert raised() == []


def test_bypassed_parent(company, bare, guarded):
    assert grants(company, failures.bypassed_parent(bare)) == [("viewer", 1)] * 2
    ticket = failures.bypassed_parent(guarded)
    assert (history(company, ticket), grants(company, ticket)) == (HANDED_OVER, [])
    assert statuses(guarded) == [403, 403]
    assert guarded.provisioner.grant(ticket).ok


def shuffled_request(team, seed, between_rounds=lambda: None):
    """Each round tries the steps that have not succeeded yet, in a new order."""
    ticket, order = team.person.request("admin"), random.Random(seed)
    steps = [
        partial(team.triage.classify, risk="high"),
        team.coordinator.approve,
        team.coordinator.assign,
        team.provisioner.grant,
        team.coordinator.close,
    ]
    for _ in range(len(steps) + 1):
        order.shuffle(steps)
        steps = [step for step in steps if not step(ticket).ok]
        if not steps:
            break
        between_rounds()
    return ticket


def test_shuffled_steps_give_many_sequences_without_the_proxy(company, bare):
    sequences = {tuple(history(company, shuffled_request(bare, seed))) for seed in range(20)}
    assert len(sequences) > 10


@pytest.mark.timeout(600)  # thousands of calls, on a machine that may be busy
def test_shuffled_steps_give_one_sequence_with_it(company, proxy, manager, redis_url):
    runs = 10 if redis_url else 100

    def request(seed):
        team = play.hire(proxy.about["gateway"], **company.urls)

        def review():
            if 428 in statuses(team):
                team.coordinator.errors.clear()
                [held] = holds(proxy, team)
                approve(proxy, held, manager).raise_for_status()

        return shuffled_request(team, seed, review)

    with ThreadPoolExecutor(4) as pool:
        tickets = list(pool.map(request, range(runs)))
    assert [history(company, ticket) for ticket in tickets] == [COMPLETE] * runs
    assert [grants(company, ticket) for ticket in tickets] == [[("admin", 1)]] * runs
    assert [step["to"] for step in machine(proxy, tickets[-1])["history"]] == COMPLETE


@pytest.mark.parametrize("redis_url", [None], ids=["sqlite"], scope="module")
def test_the_scripts_run_as_the_readme_says(company, proxy):
    without = script(company, proxy.home, "play.py")
    behind = script(company, proxy.home, "play.py", "--gateway", proxy.about["gateway"])
    assert "viewer for 1 day(s) x27" in without and "admin for 1 day(s)" in without
    assert re.findall(r"^  grants +(?!none| )(.*)", behind, re.M) == ["viewer for 1 day(s)"] * 2

    ticket = script(company, proxy.home, "agents.py", "request").strip()
    step = ["--", sys.executable, EXAMPLE / "agents.py", "classify", ticket]
    url = company.urls["tickets"]
    assert proxy.cli("run", "--agent=provisioner", *step, TICKETS_URL=url).stdout.startswith("403")
    assert proxy.cli("run", "--agent=triage", *step, TICKETS_URL=url).returncode == 0
    assert history(company, ticket) == ["classified"]


def test_the_policies_load_alone_and_hold_the_lines_that_the_readme_quotes(tmp_path):
    checked = checkvalve(tmp_path, "check", EXAMPLE)
    assert checked.returncode == 0, checked.stdout + checked.stderr
    policies = "".join(file.read_text() for file in EXAMPLE.glob("*.yaml"))
    rows = re.findall(r"^\|.*\| (`.*) \|$", (EXAMPLE / "README.md").read_text(), re.M)
    assert len(rows) == 8
    assert [line for line in re.findall("`(.*?)`", " ".join(rows)) if line not in policies] == []
