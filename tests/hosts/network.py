"""Two hosts on one machine: network namespaces with a cable between them."""

import contextlib
import os
import subprocess
import sys

import pytest

ADDRESSES = ("10.203.0.1", "10.203.0.2")


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


class Network:
    def __init__(self, names, folder, cleanup):
        self._names, self._folder, self._cleanup = names, folder, cleanup

    def torchrun(self, ranks_each, *arguments, **variables):
        """Start the same command on both hosts."""
        return [self._start(host, ranks_each, arguments, variables) for host in (0, 1)]

    def _start(self, host, ranks, arguments, variables):
        launch = f"-m torch.distributed.run --nnodes 2 --node-rank {host} --nproc-per-node {ranks}"
        meet = f"--master-addr {ADDRESSES[0]} --master-port 29500"
        inside = ["ip", "netns", "exec", self._names[host], sys.executable]
        with open(self._folder / f"errors-{host}", "w") as errors:
            process = subprocess.Popen(
                [*inside, *launch.split(), *meet.split(), *arguments],
                cwd=self._folder,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "cable", **variables},
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.terminate)  # torchrun then ends what it has started.
        return process

    def errors(self, host):
        return (self._folder / f"errors-{host}").read_text()

    def cut(self):
        _ip(f"-n {self._names[1]} link set cable down")


@contextlib.contextmanager
def two_hosts(folder):
    names = [f"abreast-{os.getpid()}-{host}" for host in (0, 1)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                _ip(f"netns add {name}")
                cleanup.callback(_ip, f"netns delete {name}")
            _ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip(f"-n {name} address add {address}/24 dev cable")
            _ip(f"-n {name} link set cable up")
            _ip(f"-n {name} link set lo up")
        yield Network(names, folder, cleanup)
