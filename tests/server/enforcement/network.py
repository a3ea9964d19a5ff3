"""Three hosts in network namespaces of their own, with no link to this machine's network.

    agent 192.0.2.2 --- 192.0.2.1 router 198.51.100.1 --- 198.51.100.10 and .20 world

They live in a user namespace, so no root is needed.
"""

import contextlib
import os
import shutil
import subprocess

ROUTER, SHOP, OTHER, SHOP_V6 = "192.0.2.1", "198.51.100.10", "198.51.100.20", "2001:db8:2::10"
HOSTS = f"127.0.0.1 localhost\n{SHOP} api.shop.test alias.test\n{OTHER} other.test\n"


class Host:
    def __init__(self, stack, *command):
        holder = [*command, "sh", "-c", "echo up; exec cat"]  # it ends when its input closes
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(holder, **pipes))
        assert process.stdout.readline(), "this test needs user and network namespaces"
        self.pid = process.pid
        assert os.readlink(f"/proc/{self.pid}/ns/net") != os.readlink("/proc/self/ns/net")
        self.enter = ["nsenter", f"--target={self.pid}", "-U", "-n", "-m", "--preserve-credentials"]

    def run(self, *command):
        return subprocess.run(
            [*self.enter, *map(str, command)],
            env={"PATH": os.environ["PATH"]},  # no proxy settings
            capture_output=True,
            text=True,
            timeout=30,
            check=False,
        )

    def sh(self, script):
        result = self.run("sh", "-ec", script)
        assert result.returncode == 0, result.stderr

    @contextlib.contextmanager
    def serving(self, *command, **options):
        """From the command's first line of output on."""
        command = [*self.enter, *map(str, command)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
            try:
                assert process.stdout.readline()
                yield
            finally:
                process.terminate()


def build(stack, folder):
    """The agent, the router and the world. Names are looked up in HOSTS and nowhere else."""
    for program in ("unshare", "nsenter", "ip", "nft"):
        assert shutil.which(program), f"{program} is not on PATH; tests/run installs it"
    router = Host(stack, "unshare", "-Urnm")
    agent, world = (Host(stack, *router.enter, "unshare", "-n") for _ in "ab")
    (folder / "hosts").write_text(HOSTS)
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    router.sh(f"""
        mount --bind {folder}/hosts /etc/hosts
        mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
        echo 1 > /proc/sys/net/ipv4/ip_forward
        echo 1 > /proc/sys/net/ipv6/conf/all/forwarding
        ip link add agents0 type veth peer name eth0 netns {agent.pid}
        ip link add world0 type veth peer name eth0 netns {world.pid}
    """)
    _configure(router, "agents0", [f"{ROUTER}/24", "2001:db8:1::1/64"])
    _configure(router, "world0", ["198.51.100.1/24", "2001:db8:2::1/64"])
    _configure(agent, "eth0", ["192.0.2.2/24", "2001:db8:1::2/64"], [ROUTER, "2001:db8:1::1"])
    addresses = [f"{SHOP}/24", f"{OTHER}/24", f"{SHOP_V6}/64"]
    _configure(world, "eth0", addresses, ["198.51.100.1", "2001:db8:2::1"])
    return agent, router, world


def _configure(host, link, addresses, gateways=()):
    lines = [f"echo 0 > /proc/sys/net/ipv6/conf/{link}/accept_dad"]  # usable at once
    lines += [f"ip address add {address} dev {link}" for address in addresses]
    lines += ["ip link set lo up", f"ip link set {link} up"]
    lines += [f"ip route add default via {gateway}" for gateway in gateways]
    host.sh("\n".join(lines))
