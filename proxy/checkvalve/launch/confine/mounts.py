"""Which files a confined command sees and may change, as arguments for bubblewrap."""

import contextlib
import os
import site
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import checkvalve
from checkvalve.core.errors import CheckvalveError
from checkvalve.core.values import printable

Mode = Literal["write", "read", "hide"]

_PRIVATE = (".ssh", ".gnupg")
# What the user's next shell or login runs, outside the sandbox.
_RUN_LATER = (
    *(".profile", ".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases"),
    *(".zshenv", ".zprofile", ".zshrc", ".zlogin", ".gitconfig", ".config/git", ".config/fish"),
    *(".config/systemd", ".config/autostart", ".config/environment.d"),
)


class _Mounts(dict[Path, Mode]):
    def mode(self, path: Path) -> Mode:
        return next((self[each] for each in (path, *path.parents) if each in self), "read")

    def restrict(self, path: Path, mode: Mode) -> None:
        """For all below it, too."""
        if self.mode(path) not in ("hide", mode) or any(path in p.parents for p in self):
            for below in [p for p in self if path in p.parents and self[p] != "hide"]:
                del self[below]
            self[path] = "hide" if self.mode(path) == "hide" else mode


def _real(paths: Iterable[str | Path]) -> list[Path]:
    return sorted({Path(os.path.realpath(path)) for path in paths if os.path.exists(path)})


def is_in_project(folder: str | Path) -> bool:
    """Below the current folder, unless that holds all of the home directory."""
    here, home = Path.cwd(), Path(os.path.realpath(os.path.expanduser("~")))
    return here in Path(os.path.realpath(folder)).parents and not home.is_relative_to(here)


def arguments(
    policies: Sequence[str],
    secrets: Sequence[str],
    writable: Sequence[str],
    modules: Sequence[str] = (),
) -> list[str]:
    """`modules` are the folders from which the server imports."""
    here, home = Path.cwd(), Path(os.path.expanduser("~"))
    # /run has the sockets of Docker, systemd and D-Bus, each of which would act for the command.
    mounts = _Mounts({Path("/run"): "hide"} if os.path.isdir("/run") else {})
    mounts |= dict.fromkeys(_real(["/run/current-system", "/run/opengl-driver"]), "read")
    own = _real([here, "/tmp", "/var/tmp", tempfile.gettempdir(), home])
    for path in sorted({*own, *_real(writable)} - {Path("/")}):
        if mounts.mode(path) != "write":
            mounts[path] = "write"

    programs = _real(filter(os.path.isabs, os.get_exec_path()))
    code = [sys.prefix, sys.base_prefix, site.getusersitepackages(), *checkvalve.__path__]
    code += modules
    later = _real([*filter(None, code), *(home / name for name in _RUN_LATER)])
    for path in sorted({*later, *(p for p in programs if not is_in_project(p))} - set(own)):
        if mounts.mode(path) == "write" and path not in _real(writable):
            mounts[path] = "read"
            if path in here.parents:
                mounts[here] = "write"
    for path in _real(policies):
        mounts.restrict(path, "read")
    for path in _real([*secrets, *(home / name for name in _PRIVATE), *_sockets()]):
        mounts.restrict(path, "hide")
    for path in _real(modules):
        if mounts.mode(path) == "write":
            print(
                f"checkvalve: warning: the server imports from {printable(str(path))}, where the "
                "command can write; start it as `checkvalve`, and without that on PYTHONPATH",
                file=sys.stderr,
            )
    for policy in policies:
        _check_links(Path(policy), mounts)

    # A mount point cannot be renamed, but a folder above it can, and another put in its place.
    for path in [path for path, mode in mounts.items() if mode != "write"]:
        if not _is_socket(path):
            mounts |= {above: "write" for above in path.parents if mounts.mode(above) == "write"}
    found = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    for path, mode in sorted(mounts.items()):
        if mode != "hide":
            found += ["--bind" if mode == "write" else "--ro-bind", str(path), str(path)]
        elif mounts.mode(path.parent) != "hide":
            found += (
                ["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", os.devnull, str(path)]
            )
    return found


def _check_links(path: Path, mounts: _Mounts, depth: int = 0) -> None:
    """Nothing can be mounted on a symbolic link, so nothing would keep one from being replaced."""
    for part in (path, *path.parents) if depth < 40 else ():
        if part.is_symlink():
            folder = Path(os.path.realpath(part.parent))
            if mounts.mode(folder) == "write":
                raise CheckvalveError(
                    f"--confine: the command could change the policies by replacing the link "
                    f"{part}; give --policies the path that it leads to"
                )
            _check_links(folder / os.readlink(part), mounts, depth + 1)


def _is_socket(path: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False


def _sockets() -> Iterator[str]:
    """Those that have a path are reached through the file system, even where that is read-only."""
    for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n")[1:]:
        path = "".join(line.split(None, 7)[7:])
        if path and not path.startswith(("@", "/dev/")) and _is_socket(path):
            yield path
