"""No cluster is used: kustomize builds the manifests, and the pods' commands run on loopback."""

import contextlib
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import trustme
import yaml

from checkvalve.node import DRAIN
from checkvalve.server.proxy.interceptor import ensure_ca
from tests.support.ports import free_port
from tests.support.proxy import clean_environment
from tests.support.redis_server import RedisServer
from tests.support.upstream import Api

EXAMPLE = Path(__file__).parents[3] / "docker/kubernetes/example"
HOME = "/var/lib/checkvalve"  # as the image sets it


@pytest.fixture(scope="module")
def built():
    assert shutil.which("kustomize"), "kustomize is not on PATH; tests/run installs it"
    result = subprocess.run(["kustomize", "build", EXAMPLE], capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (0, b"")
    return list(yaml.safe_load_all(result.stdout))


def of_kind(built, kind):
    return [found for found in built if found["kind"] == kind]


def template(built, kind):
    (found,) = of_kind(built, kind)
    return found["spec"]["template"]


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


def open_ports(built, pod, way, peer):
    """By the policies that select the pod, for a peer in its namespace."""
    specs = [policy["spec"] for policy in of_kind(built, "NetworkPolicy")]
    specs = [s for s in specs if selects(s["podSelector"], pod) and way.title() in s["policyTypes"]]
    assert specs, "all is open"
    return {
        port["port"]
        for rule in (rule for spec in specs for rule in spec[way])
        for other in rule["to" if way == "egress" else "from"]
        if "namespaceSelector" not in other and selects(other["podSelector"], peer)
        for port in rule["ports"]
    }


def test_an_agent_reaches_only_the_doors_and_gets_only_its_token(built):
    server, agent = template(built, "StatefulSet"), template(built, "Job")
    ports = {p["name"]: p["containerPort"] for p in server["spec"]["containers"][0]["ports"]}
    doors = {ports["proxy"], ports["gateway"]}
    assert open_ports(built, agent, "egress", server) == doors
    assert open_ports(built, server, "ingress", agent) == doors
    assert open_ports(built, agent, "egress", {"metadata": {"labels": {"app": "redis"}}}) == set()
    (service,) = of_kind(built, "Service")
    assert {p["targetPort"]: p["port"] for p in service["spec"]["ports"]} == ports
    env = agent["spec"]["containers"][0]["env"]
    assert [e["valueFrom"]["secretKeyRef"]["name"] for e in env if "valueFrom" in e] == ["agent"]


def test_a_replica_has_time_to_drain_and_another_stays_up(built):
    (replicas,), server = of_kind(built, "StatefulSet"), template(built, "StatefulSet")
    (budget,), (service,) = of_kind(built, "PodDisruptionBudget"), of_kind(built, "Service")
    assert selects(budget["spec"]["selector"], server)
    assert selects({"matchLabels": service["spec"]["selector"]}, server)
    assert replicas["spec"]["replicas"] > budget["spec"]["maxUnavailable"]
    _, pause = server["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert server["spec"]["terminationGracePeriodSeconds"] > int(pause) + DRAIN + 2


class Pod:
    """A pod's one container, with its volumes below a folder, laid out as the kubelet does it."""

    def __init__(self, workload, folder, config_maps, secrets):
        spec = workload["spec"]["template"]["spec"]
        claims = [c["metadata"]["name"] for c in workload["spec"].get("volumeClaimTemplates", ())]
        (self.container,), self.folder = spec["containers"], folder
        volumes = {volume["name"]: volume for volume in spec["volumes"]} | dict.fromkeys(claims, ())
        self._mounts = [mount["mountPath"] for mount in self.container["volumeMounts"]]
        for mount in self.container["volumeMounts"]:
            volume, path = volumes[mount["name"]], Path(self.moved(mount["mountPath"]))
            if mount["name"] not in claims:  # only those outlive a pod
                shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True, exist_ok=True)
            if "secret" in volume:
                self._project(path, secrets[volume["secret"]["secretName"]])
            elif "configMap" in volume:
                self._project(path, config_maps[volume["configMap"]["name"]])
        self.env = clean_environment(f"{folder}{HOME}", TMPDIR=self.moved("/tmp"))
        self.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        for variable in self.container["env"]:
            ref = variable.get("valueFrom", {}).get("secretKeyRef")
            value = secrets[ref["name"]][ref["key"]] if ref else variable["value"]
            self.env[variable["name"]] = value
        words = self.container.get("command", ["checkvalve"]) + self.container["args"]
        self.command = list(map(self.moved, words))

    def moved(self, word):
        return f"{self.folder}{word}" if word in self._mounts else word

    def _project(self, path, files):
        (path / "..1").mkdir()
        (path / "..data").symlink_to("..1")
        for name, text in files.items():
            (path / "..1" / name).write_text(text)
            (path / name).symlink_to(f"..data/{name}")

    def serve(self, stack, **env):
        self.ports = {port["name"]: free_port() for port in self.container["ports"]}
        env |= {f"CHECKVALVE_{name.upper()}_PORT": str(n) for name, n in self.ports.items()}
        self.env |= env
        self.process = subprocess.Popen(self.command, env=self.env, stdout=subprocess.PIPE)
        stack.enter_context(self.process)
        stack.callback(self.process.terminate)

    def probe(self, kind):
        get = self.container[f"{kind}Probe"]["httpGet"]
        url = f"http://127.0.0.1:{self.ports[get['port']]}{get['path']}"
        return httpx.get(url, trust_env=False, verify=False, timeout=30).status_code


def test_the_pods_commands_work_together(built, tmp_path):
    config_maps = {c["metadata"]["name"]: c["data"] for c in of_kind(built, "ConfigMap")}
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "upstream.pem")
    certificate = ensure_ca(tmp_path / "ca")
    with contextlib.ExitStack() as stack:
        api = stack.enter_context(Api(tls))
        redis = stack.enter_context(RedisServer(tmp_path / "redis"))
        keys = {
            "redis-url": redis.url,
            "secret.key": "k" * 64 + "\n",
            "admin.token": "t" * 64 + "\n",
        }
        ca = {file.name: file.read_text() for file in (tmp_path / "ca").glob("*.pem")}
        secrets = {"checkvalve": keys, "checkvalve-ca": ca}
        (spec,), (job,) = of_kind(built, "StatefulSet"), of_kind(built, "Job")
        one, other = replicas = [Pod(spec, tmp_path / n, config_maps, secrets) for n in "ab"]
        upstream = {"UPSTREAM": f"shop={api.url}", "UPSTREAM_CA": str(tmp_path / "upstream.pem")}
        upstream = {f"CHECKVALVE_{name}": value for name, value in upstream.items()}
        for replica in replicas:
            replica.serve(stack, **upstream)
        for replica in replicas:
            about = json.loads(replica.process.stdout.readline())
            assert Path(about["ca_file"]).read_bytes() == certificate
            assert {replica.probe(kind) for kind in ("startup", "liveness", "readiness")} == {200}

        create = ["checkvalve", "token", "create", "--agent", "example"]
        secrets["agent"] = {"token": subprocess.check_output(create, env=one.env, text=True)}
        agent = Pod(job, tmp_path / "agent", config_maps, secrets)
        assert agent.env["CHECKVALVE_GATEWAY_URL"] == "http://checkvalve:8081"
        agent.env["CHECKVALVE_GATEWAY_URL"] = f"http://127.0.0.1:{other.ports['gateway']}"
        api.records["/orders"] = {"seen": True}
        command = [word.replace("https://api.shop.example", api.url) for word in agent.command]
        ran = subprocess.run(command, env=agent.env, capture_output=True, text=True, check=False)
        assert (ran.returncode, "seen" in ran.stdout, len(api.requests)) == (0, True, 1), ran.stderr
        assert "checkvalve trace" in ran.stderr  # which it says only if a call came through
        assert not Path(agent.env["CHECKVALVE_HOME"]).exists()  # the pod could not write there

        one.process.send_signal(signal.SIGTERM)
        assert one.process.wait(40) == 0
        redis.kill()
        assert (other.probe("readiness"), other.probe("liveness")) == (503, 200)

        other.process.terminate()  # no replica is left, and Redis comes back empty
        other.process.wait()
        shutil.rmtree(redis.folder)
        redis.folder.mkdir()
        redis.start()
        again = Pod(spec, one.folder, config_maps, secrets)
        again.serve(stack, **upstream)
        assert again.process.stdout.readline()
        assert (again.probe("readiness"), again.probe("liveness")) == (503, 200)
        status = ["checkvalve", "store", "status"]
        said = subprocess.run(status, env=again.env, capture_output=True, text=True, check=False)
        assert "the store was emptied" in said.stdout + said.stderr
