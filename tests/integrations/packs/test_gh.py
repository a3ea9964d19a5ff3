"""The github pack, with GitHub's own command line."""

import os
import shlex
import subprocess

from tests.integrations.packs.github_graph import Graph, ToGateway
from tests.integrations.packs.serving import named_call, serve_packs

DAY = """\
api -X POST repos/octo/app/git/refs -f ref=refs/heads/topic -f sha=a
api -X PUT repos/octo/app/contents/a.txt -f message=Add -f content=aGk= -f branch=topic
pr create --head topic --base main --title Fix --body Text --label bug --draft
pr edit 1 --body Better --add-label bug
pr ready 1
pr view 1 --json title,labels,reviews
pr comment 1 --body Ready
pr review 1 --request-changes --body Almost
"""


def test_a_pull_request_is_opened_labelled_edited_and_reviewed_with_no_person(tmp_path):
    with (
        Graph() as api,
        serve_packs(tmp_path, github=api.url) as proxy,
        ToGateway(f"{proxy.about['gateway']}/github") as door,
    ):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GH_TOKEN": "dummy"}
        env |= {"GH_HOST": "github.localhost", "GH_REPO": "github.localhost/octo/app"}
        env |= {"HTTP_PROXY": door.url, "HTTPS_PROXY": door.url}
        env |= {"GH_NO_UPDATE_NOTIFIER": "1", "DO_NOT_TRACK": "1"}

        def gh(line):
            options = {"env": env, "cwd": tmp_path, "capture_output": True, "text": True}
            return subprocess.run(["gh", *shlex.split(line)], **options, timeout=60, check=False)

        for line in DAY.splitlines():
            assert (done := gh(line)).returncode == 0, (line, done.stderr)
        assert proxy.queue() == []
        assert named_call(gh("pr review 1 --approve").stderr, "held")
    assert sorted(api.effects) == [
        "POST /repos/octo/app/git/refs",
        "PUT /repos/octo/app/contents/a.txt",
        "addComment",
        "addLabelsToLabelable",
        "addPullRequestReview",
        "createPullRequest",
        "markPullRequestReadyForReview",
        "updatePullRequest",
        "updatePullRequest",
    ]
