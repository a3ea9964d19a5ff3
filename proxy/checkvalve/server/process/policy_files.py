"""A running server's policy files: when they have changed, and how they are compiled."""

import asyncio
import fcntl
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from checkvalve.core.errors import CheckvalveError
from checkvalve.policy.loader import load
from checkvalve.policy.model import Policy
from checkvalve.policy.sources import Source, read_sources
from checkvalve.settings import Settings

_LOOK_EVERY = 0.25
# A call gives the interpreter up many times, and would wait 5 ms each time to get it back.
_QUICK_SWITCH = 0.0002


@dataclass(frozen=True)
class Reading:
    """What the files held at one moment, or why that is no policy."""

    sources: tuple[Source, ...] = ()
    problem: str = ""


class PolicyFiles:
    """Compares contents, so it does not matter how a file was replaced, or on what file system."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.pause = _LOOK_EVERY
        self.can_be_reread = all(os.path.isfile(p) or os.path.isdir(p) for p in settings.policies)

    async def read(self) -> Reading:
        return await asyncio.to_thread(self._read)

    def _read(self) -> Reading:
        if not self.can_be_reread:
            return Reading(problem="a policy that came through a pipe cannot be read again")
        started = time.thread_time()
        try:
            sources = read_sources(self._settings.policies, self._settings.packs)
        except (CheckvalveError, OSError, RuntimeError) as error:  # the last: a loop of links
            return Reading(problem=str(error))
        finally:  # a huge folder gets at most a twentieth of a core
            self.pause = max(_LOOK_EVERY, 20 * (time.thread_time() - started))
        return Reading(tuple(sources))


def being_written(sources: Sequence[Source]) -> str | None:
    """A file that is open for writing. Its first half may well be a valid and laxer policy.

    Linux refuses a read lease on such a file, but says so only to the file's owner and to root.
    """
    if sys.platform == "linux":
        for source in sources:
            try:
                with open(source.file, "rb") as file:
                    # A writer that comes meanwhile raises a signal, and the usual one would kill.
                    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            except BlockingIOError:
                if not _is_remote(source.file):
                    return source.file
            except OSError:
                continue
    return None


def _is_remote(file: str) -> bool:
    """NFS and SMB refuse a lease whenever their server has granted none."""
    number = os.stat(file).st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        kinds = [line.partition(" - ")[2] for line in mounts if line.split()[2] == device]
    return any(kind.startswith(("nfs", "cifs", "smb")) for kind in kinds)


def compile_policy(sources: Sequence[Source], settings: Settings) -> Policy:
    policy = load(sources, settings.upstreams, shadow=settings.shadow)
    for api in policy.apis.values():  # or else the first call would build these
        _ = api.action_router, api.resource_router, api.reads_run
    return policy


async def compile_beside_calls(sources: Sequence[Source], settings: Settings) -> Policy:
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_QUICK_SWITCH)
    try:
        return await asyncio.to_thread(compile_policy, sources, settings)
    finally:
        sys.setswitchinterval(usual)


def packed(sources: Sequence[Source]) -> list[tuple[str, str]]:
    """For a worker, which must compile the very bytes that the main process has read."""
    return [(source.file, source.content.decode("latin-1")) for source in sources]


def unpacked(pairs: list[tuple[str, str]]) -> list[Source]:
    return [Source(file, content.encode("latin-1")) for file, content in pairs]
