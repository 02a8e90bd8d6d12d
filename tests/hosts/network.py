"""Hosts on one machine. Each has its own network stack, host name, processes and disk, and runs as an ordinary user."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

GATEWAY_ADDRESS = "10.0.0.1"  # the test process
UID = 185  # as in Spark's container image
STARTUP_TIMEOUT_SECONDS = 120
_SYSTEM_DIRECTORIES = ("/bin", "/etc", "/lib", "/lib64", "/sys", "/usr")


@contextmanager
def enter_private_network():
    """Move this thread, and those that it starts, to a network namespace that has only a bridge and no route out."""
    with open("/proc/thread-self/ns/net") as original_namespace:
        os.unshare(os.CLONE_NEWNET)
        try:
            _run_ip("link add name bridge0 address 02:00:00:00:00:01 up type bridge")
            _run_ip(f"address add {GATEWAY_ADDRESS}/24 dev bridge0")
            yield
        finally:
            os.setns(original_namespace, os.CLONE_NEWNET)


@dataclass(frozen=True)
class Image:
    """What every host starts from."""

    bwrap_path: Path
    mounts: dict[str, Path]
    """The read-only directories, by their path on the host."""
    env: dict[str, str]


class Host:
    """Runs one command on the bridge of `enter_private_network`. Only its /tmp is writable, and starts empty."""

    def __init__(self, name, index, image, directory):
        self.name, self.address, self._index = name, f"10.0.0.{index}", index
        self._image, self._directory = image, directory / name
        self._namespace, self._log_path = f"recjobs-{os.getpid()}-{name}", self._directory / "log"
        self.process = None
        self._directory.mkdir()

    def start(self, *command):
        mac_address = f"02:00:00:00:00:{self._index:02x}"  # constant, so that ARP caches stay valid after a restart
        _run_ip(f"netns add {self._namespace}")
        _run_ip(f"link add name {self.name} type veth peer name eth0 address {mac_address} netns {self._namespace}")
        _run_ip(f"link set dev {self.name} master bridge0 up")
        for arguments in (f"address add {self.address}/24 dev eth0", "link set dev eth0 up", "link set dev lo up"):
            _run_ip(f"-netns {self._namespace} {arguments}")
        command = ["ip", "netns", "exec", self._namespace, *self._build_sandbox_command(), *command]
        with self._log_path.open("a") as log:
            self.process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def kill(self):
        """Like a power failure: the link goes first, so that no peer is told that its connections have closed."""
        if self.process:
            _run_ip(f"link delete dev {self.name}")
            self.kill_processes()
            self.process = None
            _run_ip(f"netns delete {self._namespace}")

    def kill_processes(self):
        """The link stays up, so peers see their connections close."""
        self.process.kill()  # the kernel then kills every process in the PID namespace, and frees the tmpfs
        self.process.wait()

    def read_log(self):
        return self._log_path.read_text(errors="replace")

    def wait_for_port(self, port):
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while True:
            with socket.socket() as client:
                if client.connect_ex((self.address, port)) == 0:
                    return
            assert self.process.poll() is None, self.read_log()[-3000:]
            assert time.monotonic() < deadline, f"{self.name}:{port} is closed after {STARTUP_TIMEOUT_SECONDS} s"
            time.sleep(0.5)

    def _build_sandbox_command(self):
        files = {
            "hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n",  # as on Debian, where gloo then binds to loopback
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "passwd": f"spark:x:{UID}:{UID}::/nonexistent:/bin/sh\n",
        }
        mounts = {path: path for path in _SYSTEM_DIRECTORIES if os.path.exists(path)} | self._image.mounts
        for name, content in files.items():
            mounts[f"/etc/{name}"] = self._directory / name
            (self._directory / name).write_text(content)
        env = self._image.env | {"SPARK_LOCAL_IP": self.address, "SPARK_LOCAL_HOSTNAME": self.address}
        command = [self._image.bwrap_path, "--die-with-parent", "--unshare-pid", "--unshare-ipc", "--unshare-uts"]
        command += ["--hostname", self.name, "--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"]
        for path, source in mounts.items():
            command += ["--perms", "755", "--dir", Path(path).parent, "--ro-bind", source, path]
        command += ["--remount-ro", "/", "--chdir", "/tmp", "setpriv", f"--reuid={UID}", f"--regid={UID}"]
        return [*command, "--clear-groups", "env", "-i", *(f"{name}={value}" for name, value in env.items())]


def _run_ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)
