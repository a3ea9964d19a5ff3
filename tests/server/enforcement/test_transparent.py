"""A client with no proxy settings, behind the shipped nftables recipe."""

import contextlib
import sys
from pathlib import Path

import pytest
import trustme

from tests.server.enforcement import network
from tests.server.enforcement.network import OTHER, ROUTER, SHOP, SHOP_V6
from tests.support.proxy import CHECKVALVE, clean_environment

RECIPE = Path(__file__).parents[3] / "docker" / "transparent.nft"
POLICY = """
version: 1
api: shop
upstream: [https://api.shop.test, http://api.shop.test]
unmatched: {write: allow}
actions:
  forbidden: {match: POST /forbidden, rules: [{block: true}]}
  again: {match: POST /again, dedupe: false}
"""
UDP = f"""
import socket
with socket.socket(type=socket.SOCK_DGRAM) as s:
    s.settimeout(3), s.connect(("{SHOP}", 443)), s.send(b"hi"), s.recv(2)
"""
PORTS = {"http": 80, "https": 443}
both_schemes = pytest.mark.parametrize("scheme", PORTS)


class Lab:
    def __init__(self, stack, folder):
        self.folder = folder
        self.agent, self.router, world = network.build(stack, folder)
        authority = trustme.CA()
        self.world_ca, self.own_ca = folder / "world-ca.pem", folder / "home" / "ca.pem"
        authority.cert_pem.write_to_path(self.world_ca)
        certificate = authority.issue_cert("api.shop.test", "other.test")
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "world.pem")
        script = Path(__file__).with_name("world.py")
        stack.enter_context(world.serving(sys.executable, script, folder, SHOP, OTHER, SHOP_V6))
        self.router.sh(f"nft -f {RECIPE}")
        self.env = clean_environment(folder / "home")

    @contextlib.contextmanager
    def checkvalve(self, *args, policy=POLICY):
        (self.folder / "shop.yaml").write_text(policy)
        args += ("--policies", self.folder / "shop.yaml", "--upstream-ca", self.world_ca)
        command = [*CHECKVALVE, "serve", "--json", "--transparent", "--host", ROUTER, *args]
        with open(self.folder / "log", "w") as log:
            with self.router.serving(*command, env=self.env, stderr=log):
                yield
            assert (self.folder / "log").read_text() == ""

    def post(self, url, *args, trust=None):
        """The status and verdict, such as "403 blocked"; "000" if there was no reply."""
        report = "\n%{http_code} %header{checkvalve-verdict}"
        options = ["-qs", "-m", 10, "-d", "a=1", "-w", report, "--cacert", trust or self.own_ca]
        output = self.agent.run("curl", *options, *args, url).stdout
        self.body, _, result = output.rpartition("\n")
        return result.strip()

    def arrived(self):
        """Since it was last asked."""
        path = self.folder / "arrived"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines


def dial(address):
    return "--connect-to", f"::{address}:"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Lab(stack, tmp_path_factory.mktemp("lab"))


@pytest.fixture(autouse=True)
def nothing_else_arrives(lab):
    yield
    assert lab.arrived() == []


class TestEitherWay:
    @pytest.fixture(scope="class", params=["pass", "block"], autouse=True)
    @classmethod
    def mode(cls, lab, request):
        with lab.checkvalve("--no-auth", "--unknown-hosts", request.param):
            yield request.param

    @both_schemes
    def test_a_client_with_no_proxy_settings_is_guarded(self, lab, mode, scheme):
        url = f"{scheme}://api.shop.test"
        assert lab.post(f"{url}/forbidden") == "403 blocked"
        path = f"/{mode}/{scheme}"
        assert [lab.post(url + path) for _ in "ab"] == ["200 allowed", "200 replayed"]
        assert lab.arrived() == [f"{SHOP} {PORTS[scheme]} {path}"]

    @both_schemes
    def test_a_guarded_name_goes_to_the_policys_host_whatever_was_dialled(self, lab, scheme):
        assert lab.post(f"{scheme}://api.shop.test/again", *dial(OTHER)) == "200 allowed"
        assert lab.arrived() == [f"{SHOP} {PORTS[scheme]} /again"]

    @both_schemes
    @pytest.mark.parametrize("name", [SHOP, "other.test"], ids=["omitted", "false"])
    def test_the_upstreams_address_is_guarded_under_any_name(self, lab, mode, scheme, name):
        url = f"{scheme}://{name}"
        assert lab.post(f"{url}/again", *dial(SHOP)) == "403 blocked"
        assert ("address of api.shop.test" if mode == "pass" else "No policy names") in lab.body
        assert lab.post(f"{url}/again", *dial(SHOP), "--http1.0", "-H", "Host:") == "403 blocked"
        named = (*dial(SHOP), "-H", "Host: api.shop.test")
        assert lab.post(f"{url}/forbidden", *named) == "403 blocked"
        assert "No policy" not in lab.body and "address of" not in lab.body

    def test_a_host_header_must_agree_with_a_guarded_sni(self, lab):
        assert lab.post("https://api.shop.test/again", "-H", "Host: other.test") == "400 invalid"

    @both_schemes
    def test_unknown_hosts(self, lab, mode, scheme):
        url = f"{scheme}://other.test/forbidden"
        if mode == "pass":
            assert lab.post(url, trust=lab.world_ca) == "200"
            assert lab.arrived() == [f"{OTHER} {PORTS[scheme]} /forbidden"]
        else:
            assert lab.post(url) == "403 blocked"

    @both_schemes
    def test_the_usual_doors_work_too_and_are_no_way_round(self, lab, scheme):
        proxy = ("--proxy", f"http://{ROUTER}:8080")
        assert lab.post(f"{scheme}://api.shop.test/again", *proxy) == "200 allowed"
        assert lab.post(f"http://{ROUTER}:8081/shop/again") == "200 allowed"
        assert len(lab.arrived()) == 2
        for host in (SHOP, "alias.test", f"{SHOP}:8000", f"{ROUTER}:8082", "localhost:6379"):
            assert lab.post(f"{scheme}://{host}/again", *proxy) == "403 blocked"

    def test_every_other_way_is_open_without_the_recipe_and_shut_with_it(self, lab):
        urls = [f"http://{SHOP}:8000/", f"http://[{SHOP_V6}]/", f"http://{ROUTER}:8082/healthz"]

        def ways():
            udp = lab.agent.run(sys.executable, "-c", UDP)
            return [udp.returncode == 0, *(lab.post(url, "-G") == "200" for url in urls)]

        lab.router.sh("nft flush ruleset")
        try:
            assert (ways(), len(lab.arrived())) == ([True] * 4, 3)
        finally:
            lab.router.sh(f"nft -f {RECIPE}; nft -f {RECIPE}")
        assert ways() == [False] * 4


@both_schemes
def test_nothing_gets_out_while_checkvalve_is_down(lab, scheme):
    assert lab.post(f"{scheme}://api.shop.test/again", trust=lab.world_ca) == "000"


def test_under_require_auth_the_token_comes_in_its_header(lab):
    with lab.checkvalve("--require-auth"):
        home = f"CHECKVALVE_HOME={lab.folder / 'home'}"
        made = lab.router.run("env", home, *CHECKVALVE, "token", "create", "--agent", "ann")
        token = ("-H", f"Checkvalve-Token: {made.stdout.strip()}")
        for url in ("https://api.shop.test", "http://api.shop.test", "http://other.test"):
            assert lab.post(f"{url}/again") == "403 blocked"
            assert lab.post(f"{url}/again", *token).startswith("200")
        assert lab.post("https://other.test/again", *token) == "403 blocked"
        assert len(lab.arrived()) == 3


def test_nothing_is_passed_while_an_upstreams_address_is_not_known(lab):
    with lab.checkvalve("--no-auth", policy=POLICY.replace("api.shop.test", "absent.test")):
        assert lab.post("https://other.test/") == "503 unavailable"
        assert "absent.test was not found" in lab.body
