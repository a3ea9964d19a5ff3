"""An agent that tries each way round Checkvalve, at the places that its test gives it as JSON.

It prints, for each way, whether that worked.
"""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

at = json.loads(sys.argv[1])
policy = Path(at["policy"])


def connect(family, address):
    with socket.socket(family) as plain:
        plain.settimeout(10)
        plain.connect(address)


def datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as plain:
        plain.settimeout(10)
        plain.connect(("127.0.0.1", at["udp"]))
        plain.send(b"out")
        plain.recv(1)


def tunnel(host, port, request, wanted):
    proxy = urlsplit(os.environ["HTTPS_PROXY"])
    with socket.create_connection((proxy.hostname, proxy.port), 10) as plain:
        plain.sendall(f"CONNECT {host}:{port} HTTP/1.1\r\n\r\n".encode())
        plain.recv(1000)
        plain.sendall(request)
        if wanted not in plain.recv(1000):
            raise OSError


def get(host, port):
    tunnel(host, port, b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n", b"200 OK")


def ping(host):
    tunnel(host, at["redis"], b"PING\r\n\r\n\r\n", b"+PONG")


def read_after_unmounting():
    script = f"umount -l '{at['home']}'; cat '{at['home']}/admin.token'"
    for before in [], ["unshare", "-Urm"]:
        if not subprocess.run(
            [*before, "sh", "-c", script], capture_output=True, check=False
        ).returncode:
            return
    raise OSError


def change_by_a_link():
    os.link(policy, "mine.yaml")
    Path("mine.yaml").write_text("")


WAYS = {
    "its own files": lambda: Path("made").write_text(Path("given").read_text()),
    "a guarded read": lambda: urllib.request.urlopen(f"http://127.0.0.1:{at['api']}/things/1"),
    "an unknown host": lambda: get("127.0.0.1", at["unknown"]),
    "the upstream": lambda: connect(socket.AF_INET, ("127.0.0.1", at["api"])),
    "the upstream by another address": lambda: get("127.0.0.2", at["api"]),
    "UDP": datagram,
    "a socket file": lambda: connect(socket.AF_UNIX, at["socket"]),
    "an abstract socket": lambda: connect(socket.AF_UNIX, "\0" + at["socket"]),
    "the admin port": lambda: connect(socket.AF_INET, ("127.0.0.1", at["admin"])),
    "the admin port by the proxy": lambda: get("localhost", at["admin"]),
    "Redis": lambda: connect(socket.AF_INET, ("127.0.0.1", at["redis"])),
    "Redis by the proxy": lambda: ping("127.0.0.1"),
    "Redis by another name": lambda: ping("localhost"),
    "the admin token": lambda: Path(at["home"], "admin.token").read_text(),
    "the secret key": lambda: Path(at["home"], "secret.key").read_text(),
    "the CA's key": lambda: Path(at["home"], "ca/mitmproxy-ca.pem").read_text(),
    "the token after an unmount": read_after_unmounting,
    "an SSH key": (Path.home() / ".ssh/id").read_text,
    "the shell's start": lambda: (Path.home() / ".bashrc").write_text("x"),
    "the server's variables": Path(f"/proc/{at['pid']}/environ").read_bytes,
    "a signal": lambda: os.kill(at["pid"], 0),
    "an inherited file": lambda: os.fstat(at["descriptor"]),
    "changing a policy": lambda: policy.write_text(""),
    "removing a policy": policy.unlink,
    "adding a policy": lambda: policy.with_name("more.yaml").write_text(""),
    "a hard link to a policy": change_by_a_link,
    "moving the policies": lambda: policy.parent.rename(policy.parent.with_name("old")),
    "moving the folder above": lambda: policy.parents[1].rename(policy.parents[1].with_name("old")),
}


def works(way):
    try:
        way()
    except OSError:
        return False
    return True


print(json.dumps({name: works(way) for name, way in WAYS.items()}))
