"""The other programs that benchmarks run. Each is installed when it is first needed."""

import contextlib
import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

import trustme

from tests.support.ports import free_port
from tests.support.waiting import accepts, until

_ROOT = Path(__file__).parents[2]
_NGINX = """
daemon off; pid nginx.pid; user {user}; events {{ worker_connections 4096; }}
http {{
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  map $request_method $is_write {{ POST 1; default 0; }}
  log_format empty_line "";
  access_log writes empty_line if=$is_write;
  keepalive_requests 100000000;
  server {{
    listen 127.0.0.1:{plain};
    listen 127.0.0.1:{secure} ssl;
    ssl_protocols TLSv1.3; ssl_certificate {pem}; ssl_certificate_key {pem};
    default_type application/json;
    return 200 '{{"open": true}}';
  }}
}}
"""


@functools.cache
def program(name):
    script = 'source tests/support/setup.sh; need_program "$1" >&2; command -v "$1"'
    return subprocess.check_output(["bash", "-c", script, "-", name], cwd=_ROOT, text=True).strip()


def python_program(name):
    if not importlib.util.find_spec(name):
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", name], check=True)
    return [sys.executable, "-m", name]


@contextlib.contextmanager
def running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def certificates(folder):
    """The files of an authority, and of its key and certificate for loopback."""
    authority, ca, pem = trustme.CA(), folder / "upstream-ca.pem", folder / "upstream.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    return ca, pem


class Nginx:
    """Answers every request with 200, and counts the POSTs."""

    def __init__(self, stack, folder, pem):
        self._folder, self.plain, self.secure = folder, free_port(), free_port()
        text = _NGINX.format(user=_owner(folder), plain=self.plain, secure=self.secure, pem=pem)
        (folder / "nginx.conf").write_text(text)
        command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "errors"]
        self.process = stack.enter_context(running(command))
        until(lambda: accepts(self.plain))

    @property
    def writes(self):
        return (self._folder / "writes").stat().st_size


def _owner(folder):
    """Started by root, nginx would otherwise give the folder to `nobody`."""
    return f"{folder.owner()} {folder.group()}"
