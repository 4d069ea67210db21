"""A Ray cluster on one Linux machine: a head and its workers, with a network of their own that has no route out.

Each node has its own address, host name, processes and disk. It needs the right to make namespaces, which root has.
"""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

HEAD = "10.77.0.1"
_NAMESPACES = ["--net", "--mount", "--uts", "--pid"]
_UNSHARE = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
# As `start_ray` has them. A head that `ray start` began also reports that its statistics are off, unless it has no URL.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Ray learns its own address by asking the kernel for the route to a public one. The third of those variables stops
# that, but `ray start` refuses it, and is told the address instead.
_RAY = """
import socket, ray.scripts.scripts as command
command.services.node_ip_address_from_perspective = lambda address=None: socket.gethostbyname(socket.gethostname())
command.ray_constants.ENABLE_RAY_CLUSTER = True
command.main()
"""
# By default, a dead node is missed only after 15 s or more.
_WATCHFUL = {"RAY_health_check_period_ms": "500", "RAY_health_check_failure_threshold": "3"}


def is_possible():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip", "taskset"])):
        return False
    links = "ip link add name hub type bridge && ip link add name one type veth peer name other"
    return subprocess.run([*_UNSHARE, "sh", "-c", links], capture_output=True).returncode == 0


class Node:
    def __init__(self, name, address, root, environment):
        """What the node sees in `root/disk` is what we see in `self.disk`."""
        self.name, self.address, self.disk = name, address, root / name
        self.disk.mkdir()
        # Without this file, Ray asks the clouds' metadata addresses who hosts it.
        (self.disk / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        own = {"HOME": root / "disk", "RAY_TMPDIR": root / "disk", "RAY_ADDRESS": f"{HEAD}:6379", "PWD": root}
        inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "LANG") if name in os.environ}
        self._environment = inherited | _QUIET | _WATCHFUL | {k: str(v) for k, v in (own | environment).items()}
        # Its first process ends when our end of the pipe closes, however we end, and takes all the others with it.
        script = f"""
            mount --bind {self.disk} {root}/disk && mount --bind {root}/hosts /etc/hosts
            mount --bind {root}/nsswitch.conf /etc/nsswitch.conf
            echo {name} > /proc/sys/kernel/hostname && ip link set lo up && echo up && read -r never
        """
        self._first = psutil.Popen([*_UNSHARE, "sh", "-ec", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._first.stdout.readline() == b"up\n"
        self.pid = self._first.children()[0].pid
        self._root = root
        # The machine's kernel outlives its processes, and refuses connections.
        self._network = os.open(f"/proc/{self.pid}/ns/net", os.O_RDONLY)
        self._counters = os.open(f"/proc/{self.pid}/net/snmp", os.O_RDONLY)

    def ip(self, *commands):
        command = ["nsenter", "--net", "--target", str(self.pid), "ip", "-batch", "-"]
        subprocess.run(command, input="\n".join(commands), text=True, check=True)

    def start(self, *command, folder=None, **options):
        enter = ["nsenter", *_NAMESPACES, "--target", self.pid, "env", "--chdir", folder or self._root]
        return subprocess.Popen(list(map(str, [*enter, *command])), env=self._environment, text=True, **options)

    def run(self, *command, folder=None, timeout=150):
        process = self.start(*command, folder=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        printed = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(command, process.returncode, *printed)

    def start_ray(self, *flags, core=None):
        pinned = [] if core is None else ["taskset", "--cpu-list", core]
        flags = [*flags, "--node-ip-address", self.address, "--object-store-memory", 200 << 20, "--disable-usage-stats"]
        with (self.disk / "ray.log").open("w") as log:
            return self.start(*pinned, sys.executable, "-c", _RAY, "start", *flags, stdout=log, stderr=log)

    def tries_to_leave(self):
        """How often anything here has asked for an address outside the cluster, by the kernel's count."""
        names, values = os.pread(self._counters, 1 << 16, 0).decode().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def kill(self):
        """Every process gets SIGKILL."""
        self._first.stdin.close()
        self._first.wait(30)

    def close(self):
        self.kill()
        self._first.stdout.close()
        os.close(self._network)
        os.close(self._counters)


class Cluster:
    def __init__(self, root, head, workers):
        self.root, self.head, self.workers = root, head, workers
        """All nodes share `root`, except for `root/disk`."""

    def oddsmith(self, *arguments, **options):
        return self.head.run(sys.executable, "-m", "oddsmith", *arguments, **options)


@contextmanager
def cluster(environments, cores=None):
    """With a worker for each of `environments`. Each has one CPU in Ray's eyes, and runs on its one of `cores`."""
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="c", dir="/tmp")))  # Sockets need it short.
        (root / "disk").mkdir()
        addresses = {"head": HEAD, **{f"worker{n}": f"10.77.0.{n + 1}" for n in range(1, len(environments) + 1)}}
        hosts = {"localhost": "127.0.0.1", **addresses}
        (root / "hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        (root / "nsswitch.conf").write_text("hosts: files\n")
        nodes, token = [], {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for (name, address), environment in zip(addresses.items(), [{}, *environments], strict=True):
            nodes.append(Node(name, address, root, token | environment))
            stack.callback(nodes[-1].close)
        head, *workers = nodes
        head.ip("link add name hub type bridge", f"address add {HEAD}/24 dev hub", "link set hub up")
        for node in workers:
            cable = f"link add name {node.name} type veth peer name wire netns {node.pid}"
            head.ip(cable, f"link set {node.name} master hub up")
            node.ip(f"address add {node.address}/24 dev wire", "link set wire up")

        starting = [head.start_ray("--head", "--num-cpus", 0, "--include-dashboard", "false")]
        for node, core in zip(workers, cores or [None] * len(workers), strict=True):
            starting.append(node.start_ray("--address", f"{HEAD}:6379", "--num-cpus", 1, core=core))
        for node, process in zip(nodes, starting, strict=True):
            assert process.wait(120) == 0, (node.disk / "ray.log").read_text()
        yield Cluster(root, head, workers)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Waited too long."
        time.sleep(0.02)
