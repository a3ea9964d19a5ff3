"""The github pack, with PyGithub and git against a real Gitea.

Gitea has its API below /api/v1 and git at the root, and --upstream takes one URL: so two servers.
"""

import github
import pytest

from tests.integrations.packs.github_client import pygithub, refused
from tests.integrations.packs.serving import named_call, roll_back, serve_packs
from tests.support.gitea import USER, Git
from tests.support.waiting import until

MAX_BODY = 2 * 1024 * 1024


@pytest.fixture(scope="module")
def api_proxy(gitea, tmp_path_factory):
    with serve_packs(tmp_path_factory.mktemp("api"), github=gitea.api_url) as server:
        yield server


@pytest.fixture(scope="module")
def git_proxy(gitea, tmp_path_factory):
    folder = tmp_path_factory.mktemp("git")
    with serve_packs(folder, "--max-body", MAX_BODY, github=gitea.url) as server:
        yield server


@pytest.fixture
def name(gitea):
    return gitea.repository()


@pytest.fixture
def repo(gitea, api_proxy, name, monkeypatch):
    with pygithub(api_proxy, gitea.api_url, gitea.token, monkeypatch) as client:
        yield client.get_repo(name)


def remote(gitea, name):
    return f"{gitea.url.replace('://', f'://{USER}:{gitea.token}@')}/{name}.git"


@pytest.fixture
def git(gitea, git_proxy, name, tmp_path):
    git = Git(tmp_path / "clone", git_proxy.about["proxy"])
    git("clone", remote(gitea, name), ".")
    return git


def test_issues_and_comments_are_made_once(gitea, name, repo):
    issue = repo.create_issue("It crashes", "On start.")
    comment = issue.create_comment("Looking.")
    issue.create_comment("Found it.")
    assert repo.create_issue("It crashes", "On start.").number == issue.number
    assert issue.create_comment("Looking.").id == comment.id
    assert refused("mismatch", repo.create_issue, "it crashes ", "When it starts.")
    assert [i["comments"] for i in gitea.get(f"/repos/{name}/issues")] == [2]


def test_a_pull_request_is_opened_labelled_edited_and_reviewed_with_no_person(
    gitea, name, repo, api_proxy
):
    gitea.post(f"/repos/{name}/branches", new_branch_name="topic")  # Gitea makes no ref by REST
    waiting = api_proxy.queue()
    readme = repo.get_contents("README.md", "topic")
    repo.update_file(readme.path, "Say more", "An app.", readme.sha, branch="topic")
    pull = repo.create_pull("main", "topic", title="Say more", body="A first try.")
    pull._url = repo._makeStringAttribute(f"{repo.url}/pulls/1")  # Gitea gives its page's URL
    label = repo.create_label("docs", "00ff00")
    repo.get_issue(1).edit(title="Say what it is")
    # PyGithub sends labels as a bare list, which Gitea does not take.
    repo.requester.requestJsonAndCheck(
        "POST", f"{repo.url}/issues/1/labels", input={"labels": [label.name]}
    )
    pull.create_review(body="Reads well.", event="COMMENT")
    pull.edit(body="Ready.")
    now, (review,) = (
        gitea.get(f"/repos/{name}/pulls/1"),
        gitea.get(f"/repos/{name}/pulls/1/reviews"),
    )
    assert (now["title"], now["body"], review["body"]) == (
        "Say what it is",
        "Ready.",
        "Reads well.",
    )
    assert [label["name"] for label in now["labels"]] == ["docs"]
    assert api_proxy.queue() == waiting


def test_visibility_transfer_and_deletion_wait(gitea, name, repo, api_proxy):
    repo.edit(description="An app")
    assert refused("held", repo.edit, private=False)
    assert refused("held", repo.edit, archived=True)
    assert refused("held", repo.transfer_ownership, "somebody")
    deletion = named_call(refused("held", repo.delete), "held")
    now = gitea.get(f"/repos/{name}")
    assert (now["description"], now["private"], now["archived"]) == ("An app", True, False)
    api_proxy.decide("approve", deletion)
    assert gitea.client.get(f"/repos/{name}").status_code == 404


def test_a_rollback_takes_back_a_whole_run(gitea, name, api_proxy):
    root, agent = f"/repos/{name}", api_proxy.agent(api="github", key=gitea.token)
    bug, _ = (gitea.post(f"{root}/labels", name=n, color="#ff0000") for n in ("bug", "needs info"))
    gitea.post(f"{root}/issues", title="Theirs", body="As written.", labels=[bug["id"]])
    gitea.post(f"{root}/contents/fix", content="", new_branch="fix")
    for method, path, body in [
        ("POST", "/issues", {"title": "Mine"}),
        ("POST", "/issues/2/comments", {"body": "On mine."}),
        ("PATCH", "/issues/2", {"title": "Mine, renamed"}),
        ("POST", "/issues/1/comments", {"body": "On theirs."}),
        ("POST", "/issues/1/labels", {"labels": ["needs info"]}),
        ("DELETE", f"/issues/1/labels/{bug['id']}", None),
        ("PATCH", "/issues/1", {"body": "Rewritten.", "assignees": [USER], "state": "closed"}),
        ("POST", "/pulls", {"title": "Fix it", "head": "fix", "base": "main"}),
        ("PATCH", "", {"description": "An app"}),
    ]:
        agent.request(method, root + path, json=body).raise_for_status()
    statuses, report = roll_back(api_proxy, agent.run)
    assert [status for _, status in statuses] == ["undone"] * 9, report
    theirs, mine, pull = (gitea.get(f"{root}/issues/{number}") for number in (1, 2, 3))
    assert (theirs["body"], theirs["state"], theirs["comments"]) == ("As written.", "open", 0)
    assert ([label["name"] for label in theirs["labels"]], theirs["assignees"]) == (["bug"], None)
    assert (mine["title"], mine["state"], mine["comments"]) == ("Mine", "closed", 0)
    assert (pull["state"], gitea.get(root)["description"]) == ("closed", "")


def test_a_rollback_leaves_what_someone_has_changed_since(gitea, name, api_proxy):
    root, agent = f"/repos/{name}/issues", api_proxy.agent(api="github", key=gitea.token)
    gitea.post(root, title="Theirs")
    agent.patch(f"{root}/1", json={"title": "The agent's"})
    edited, _ = (agent.post(f"{root}/1/comments", json={"body": b}).json() for b in "ab")
    agent.post(root, json={"title": "Taken up"})
    gitea.client.patch(f"{root}/1", json={"title": "A person's"})
    gitea.client.patch(f"{root}/comments/{edited['id']}", json={"body": "Corrected."})
    gitea.post(f"{root}/2/comments", body="I am on it.")
    statuses, report = roll_back(api_proxy, agent.run)
    assert [status for _, status in statuses] == ["changed", "undone", "changed", "changed"], report
    assert [c["body"] for c in gitea.get(f"{root}/1/comments")] == ["Corrected."]
    assert (gitea.get(f"{root}/1")["title"], gitea.get(f"{root}/2")["state"]) == (
        "A person's",
        "open",
    )


def test_a_merge_is_stale_once_the_head_has_moved(gitea, name, repo, git):
    """Gitea merges by another request than GitHub, so only the refusals can be shown here."""
    git.commit()
    git("push", "origin", "HEAD:refs/heads/fix")
    number = repo.create_pull("main", "fix", title="Fix it").number
    send, merge = repo.requester.requestJsonAndCheck, ("PUT", f"/repos/{name}/pulls/{number}/merge")
    assert refused("stale", send, *merge)
    seen, newer = repo.get_pull(number).head.sha, git.commit()
    git("push", "origin", "HEAD:refs/heads/fix")
    until(lambda: gitea.get(f"/repos/{name}/pulls/{number}")["head"]["sha"] == newer)
    with pytest.raises(github.GithubException, match=f"head.sha was .*{seen}.* is now .*{newer}"):
        send(*merge)
    assert not gitea.get(f"/repos/{name}/pulls/{number}")["merged"]


def test_a_push_is_judged_by_its_strictest_ref(gitea, name, git, git_proxy):
    before, commit = gitea.refs(name), git.commit()
    push = ("push", "origin", "HEAD:refs/heads/fix", "main")
    said = git.refused(*push)
    assert "[remote rejected]" in said and "A push to refs/heads/main" in said
    assert named_call(said, "held") == named_call(git.refused(*push), "held")
    assert gitea.refs(name) == before
    assert git_proxy.decide("approve", named_call(said, "held"))["state"] == "applied"
    assert gitea.refs(name) == {"refs/heads/main": commit, "refs/heads/fix": commit}
    git(*push)


def test_a_deletion_waits_and_a_branch_can_be_pushed_again(gitea, name, git, git_proxy):
    git("push", "origin", "HEAD:refs/heads/fix")
    held = named_call(git.refused("push", "origin", ":fix"), "held")
    git_proxy.decide("deny", held, note="Keep it.")
    assert "Keep it." in git.refused("push", "origin", ":fix")
    assert "refs/heads/fix" in gitea.refs(name)
    Git(git.folder)("push", "origin", ":fix")  # somebody else, not through Checkvalve
    git("push", "origin", "HEAD:refs/heads/fix")
    assert "refs/heads/fix" in gitea.refs(name)


def test_large_pushes(gitea, name, git):
    """git sends a probe and then chunks, past 1 MiB. Past --max-body a push cannot be kept."""
    git.commit(MAX_BODY * 3 // 4)
    assert named_call(git.refused("push", "origin", "main"), "held")
    commit = git.commit(MAX_BODY)
    assert "larger than" in git.refused("push", "origin", "main")
    git("push", "origin", "HEAD:refs/heads/large")
    refs = gitea.refs(name)
    assert refs["refs/heads/large"] == commit != refs["refs/heads/main"]


def test_a_shallow_clone_pushes_with_options(gitea, name, git_proxy, tmp_path):
    gitea.post(f"/repos/{name}/contents/second", content="")
    git = Git(tmp_path / "shallow", git_proxy.about["proxy"])
    git("clone", "--depth=1", remote(gitea, name), ".")
    commit = git.commit()
    held = named_call(git.refused("push", "-o", "ci.skip", "origin", "main"), "held")
    assert git_proxy.item(held)["args"]["options"] == ["ci.skip"]
    git("push", "-o", "ci.skip", "origin", "HEAD:refs/heads/fix")
    git("fetch", "--unshallow")
    assert gitea.refs(name)["refs/heads/fix"] == commit


def test_one_moved_tag_holds_a_push_of_many(gitea, name, git):
    git("tag", "v299")
    git("push", "--tags")
    before, commit = gitea.refs(name), git.commit()
    git(
        "update-ref",
        "--stdin",
        stdin="".join(f"update refs/tags/v{n} {commit}\n" for n in range(300)),
    )
    said = git.refused("push", "--tags", "--force")
    assert "Moving refs/tags/v299" in said and said.count("[remote rejected]") == 300
    assert gitea.refs(name) == before


def test_a_push_that_the_server_rejects_has_failed(gitea, name, git, git_proxy):
    gitea.post(f"/repos/{name}/branch_protections", rule_name="main")
    before = gitea.refs(name)
    git.commit()
    held = named_call(git.refused("push", "origin", "main"), "held")
    assert git_proxy.decide("approve", held)["state"] == "failed"
    assert gitea.refs(name) == before
