"""The manifests against the API's schema and each other, and a server run as they describe."""

import re
import shlex
import stat
import subprocess
import urllib.request

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from feedline import Loader, presets
from feedline_server.cli.config import VARIABLES, read_settings
from feedline_server.options import host_and_port
from support.batches import ids_of
from support.servers import FEEDLINE, Server
from support.shared import REPOSITORY

FOLDER = REPOSITORY / "docker" / "kubernetes"
MANIFESTS = {path.stem: yaml.safe_load(path.read_text()) for path in FOLDER.glob("*.yaml")}
POD, TRAINER_POD = (MANIFESTS[n]["spec"]["template"]["spec"] for n in ("deployment", "trainer"))
(SERVER,), (TRAINER,) = POD["containers"], TRAINER_POD["containers"]
PORTS = {port["name"]: port["containerPort"] for port in SERVER["ports"]}


def environment(container):
    return {each["name"]: each["value"] for each in container["env"]}


def volume_at(pod, folder):
    (name,) = [m["name"] for m in pod["containers"][0]["volumeMounts"] if m["mountPath"] == folder]
    return next(volume for volume in pod["volumes"] if volume["name"] == name)


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_each_manifest_fits_the_api_schema(version):
    assert [validate(each, version, strict=True) for each in MANIFESTS.values()] == [version] * 3
    with pytest.raises(ValidationError):
        validate({**MANIFESTS["service"], "spec": {"clusterIp": "None"}}, version, strict=True)


def test_the_variables_are_options_that_agree_with_the_pod():
    assert environment(SERVER).keys() <= VARIABLES.keys()
    options = read_settings({}, environment(SERVER)).options
    assert options.bind == (f"tcp://0.0.0.0:{PORTS['batches']}",)
    assert host_and_port(options.metrics) == ("0.0.0.0", PORTS["metrics"])
    assert not options.insecure
    assert options.drain_timeout + 1 < POD["terminationGracePeriodSeconds"]
    assert (options.device, SERVER["resources"]["limits"]["nvidia.com/gpu"]) == ("gpu", 1)
    assert volume_at(POD, options.root[0])["persistentVolumeClaim"]["readOnly"]


def test_the_trainers_address_is_a_headless_service_of_the_servers():
    service, deployment = MANIFESTS["service"], MANIFESTS["deployment"]["spec"]
    labels = deployment["template"]["metadata"]["labels"]
    assert service["spec"]["selector"] == deployment["selector"]["matchLabels"] == labels
    assert service["spec"]["clusterIP"] == "None"
    # With no proxy between, a Service's port must be the pod's.
    assert {port["targetPort"]: port["port"] for port in service["spec"]["ports"]} == PORTS
    address = f"tcp://{service['metadata']['name']}:{PORTS['batches']}"
    assert environment(TRAINER)["FEEDLINE_SERVER"] == address


@pytest.mark.parametrize("pod", [POD, TRAINER_POD], ids=["server", "trainer"])
def test_the_images_user_and_no_other_can_read_the_keys(pod):
    context = pod["securityContext"]
    dockerfile = (REPOSITORY / "docker" / "Dockerfile").read_text()
    assert f"USER {context['runAsUser']}:{context['fsGroup']}" in dockerfile
    assert volume_at(pod, "/keys")["secret"]["defaultMode"] == stat.S_IRUSR | stat.S_IRGRP
    assert "/" not in pod["containers"][0]["image"]


def mount_secret(pod, folder):
    """Made as the manual says, and laid out as the kubelet does: links into a hidden folder."""
    name = volume_at(pod, "/keys")["secret"]["secretName"]
    manual = (REPOSITORY / "docs" / "cluster.md").read_text()
    (flags,) = re.findall(f"kubectl create secret generic {name} (.*)", manual)
    (mount := folder / name).mkdir()
    (mount / "..data").mkdir()
    for flag in shlex.split(flags):
        source = folder / flag.removeprefix("--from-file=")
        (mount / "..data" / source.name).write_bytes(source.read_bytes())
        (mount / source.name).symlink_to(f"..data/{source.name}")
    return str(mount)


def test_a_server_so_set_up_passes_its_probes_and_feeds_the_trainer(photos, tmp_path):
    subprocess.run([*FEEDLINE, "keygen", "keys"], cwd=tmp_path, check=True, capture_output=True)
    variables = environment(SERVER) | {"FEEDLINE_METRICS": "0"}
    variables["FEEDLINE_KEYS"] = variables["FEEDLINE_KEYS"].replace(
        "/keys", mount_secret(POD, tmp_path)
    )
    key = environment(TRAINER)["FEEDLINE_KEY"].replace("/keys", mount_secret(TRAINER_POD, tmp_path))
    # The flags of `Server` put it on loopback and the CPU.
    with Server(photos, prefix=["env", *map("=".join, variables.items())]) as server:
        url = re.search(r"Metrics at (\S+)/metrics", server.log())[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert SERVER[probe]["httpGet"]["port"] == "metrics"
            with opener.open(url + SERVER[probe]["httpGet"]["path"]) as answer:
                assert answer.status == 200
        recipe = presets.imagenet_eval(*TRAINER["args"], batch_size=8, size=32)
        with Loader(recipe, server.address, key=key) as loader:
            assert ids_of(loader) == list(range(24))
