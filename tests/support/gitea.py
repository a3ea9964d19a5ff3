"""A real Gitea on loopback, and a git client that knows nothing of the machine's settings."""

import getpass
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import httpx

from tests.support.ports import free_port
from tests.support.waiting import accepts, until

USER, PASSWORD = "octo", "dummy-password"
_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
_SETTINGS = """\
RUN_USER = {user}
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
DISABLE_WEBHOOKS = true
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[oauth2]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[log]
LEVEL = Warn
"""


class Gitea:
    def __init__(self, folder):
        self.program = shutil.which("gitea") or shutil.which("gitea", path=_TOOLS)
        assert self.program, "gitea is not on PATH; tests/run installs it"
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.api_url = f"{self.url}/api/v1"

    def __enter__(self):
        settings = self.folder / "app.ini"
        settings.write_text(
            _SETTINGS.format(user=getpass.getuser(), folder=self.folder, port=self.port)
        )
        command = [self.program, "--config", settings, "--work-path", self.folder]
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "USER": getpass.getuser()}
        account = ["--username", USER, "--password", PASSWORD, "--email", "octo@example.test"]
        for step in (["migrate"], ["admin", "user", "create", "--admin", *account]):
            done = subprocess.run([*command, *step], env=env, capture_output=True, check=False)
            assert done.returncode == 0, done
        with open(self.folder / "output.log", "w") as log:
            self.process = subprocess.Popen([*command, "web"], env=env, stdout=log, stderr=log)
        self.client = httpx.Client(
            base_url=self.api_url, auth=(USER, PASSWORD), trust_env=False, timeout=60
        )
        try:
            until(lambda: accepts(self.port) or self.process.poll() is not None, 60)
            assert self.process.poll() is None, (self.folder / "output.log").read_text()
            self.token = self.post(f"/users/{USER}/tokens", name="tests", scopes=["all"])["sha1"]
            self.client.auth = (USER, self.token)  # a password is slow to check
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def get(self, path):
        return self.client.get(path).raise_for_status().json()

    def post(self, path, **fields):
        return self.client.post(path, json=fields).raise_for_status().json()

    def repository(self):
        """A new private repository with one commit on main, as OWNER/NAME."""
        name = f"repo-{uuid.uuid4().hex[:8]}"
        made = self.post(
            "/user/repos", name=name, private=True, auto_init=True, default_branch="main"
        )
        return made["full_name"]

    def refs(self, repository):
        return {
            ref["ref"]: ref["object"]["sha"] for ref in self.get(f"/repos/{repository}/git/refs")
        }


class Git:
    """git in one folder. With `proxy`, all its traffic goes there."""

    def __init__(self, folder, proxy=None):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1"}
        self.env |= {"GIT_TERMINAL_PROMPT": "0", **({"http_proxy": proxy} if proxy else {})}

    def attempt(self, *args, stdin=None):
        command = ["git", "-c", "user.name=Octo", "-c", "user.email=octo@example.test", *args]
        return subprocess.run(
            command,
            cwd=self.folder,
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )

    def __call__(self, *args, stdin=None):
        done = self.attempt(*args, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def refused(self, *args):
        done = self.attempt(*args)
        assert done.returncode != 0, done.stderr
        return done.stderr

    def commit(self, size=20):
        """Adds a file that cannot be compressed."""
        (self.folder / uuid.uuid4().hex).write_bytes(os.urandom(size))
        self("add", ".")
        self("commit", "-m", "Add a file")
        return self("rev-parse", "HEAD")
