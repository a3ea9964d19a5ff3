import shutil
import subprocess

import redis

from tests.support.ports import free_port
from tests.support.waiting import until


class RedisServer:
    """A real redis-server on a free loopback port, with AOF. Later arguments override."""

    def __init__(self, folder, *extra_args, program="redis-server"):
        assert shutil.which(program), f"{program} is not on PATH; tests/run installs it"
        self.program = program
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.extra_args = extra_args
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        self.process = subprocess.Popen(
            [
                *(self.program, "--bind", "127.0.0.1", "--port", str(self.port)),
                *("--dir", str(self.folder), "--logfile", "redis.log"),
                *("--save", "", "--appendonly", "yes", *map(str, self.extra_args)),
            ]
        )
        until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "redis.log").read_text()
        try:
            return self.client.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True
        except redis.RedisError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
