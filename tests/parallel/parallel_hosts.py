"""Two hosts on one cable, in network namespaces that end with the script."""

import os
import shutil
import subprocess

import pytest

_ISOLATED = ["unshare", "--map-root-user", "--net"]
_CABLE = """
set -e
ip link set lo up
unshare --net sleep 300 & second=$!
trap 'kill $second' EXIT
until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
ip link add cable type veth peer name cable netns $second
ip address add 10.0.0.1/24 dev cable; ip link set cable up
nsenter --net --target $second sh -c '
  ip address add 10.0.0.2/24 dev cable; ip link set cable up; ip link set lo up'
export GLOO_SOCKET_IFNAME=cable
"""


def run_on_two_hosts(script, folder, *arguments):
    """`script` runs on 10.0.0.1, and enters the other host with `nsenter --target $second`."""
    probe = [*_ISOLATED, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("cannot make network namespaces here")
    return subprocess.run(
        [*_ISOLATED, "bash", "-c", _CABLE + script, "two-hosts", *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=280,
    )
