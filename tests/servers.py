"""`clinfer serve` as a real process, on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

import clinfer

COMMAND = [sys.executable, "-m", "clinfer_server.cli"]
READY = re.compile(r"ready: gRPC (\S+), metrics (\S+), socket (.+)\n")


def environment(**extra):
    """Of the developer's own settings, only the device, backends, kernels and workers reach a test."""
    kept = ("CLINFER_DEVICE", "CLINFER_BACKENDS", "CLINFER_PORTABLE", "CLINFER_WORKERS")
    inherited = {k: v for k, v in os.environ.items() if k in kept or not k.startswith("CLINFER_")}
    return inherited | {"ORT_DISABLE_TELEMETRY": "1"} | extra


def run_script(code, *arguments):
    """The lines that it prints, in a process of its own."""
    command = [sys.executable, "-c", code, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment())
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def wait_until(condition, seconds=20):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return result


class ServerProcess:
    """Ready when made. Arguments are added to the command line, and override its defaults.

    `wrapper` is a command that executes the server in its own place, as `prlimit` does.
    """

    def __init__(self, *arguments, env=None, wrapper=()):
        self._folder = tempfile.TemporaryDirectory()  # pytest's are too long for a socket's path
        self._log = Path(self._folder.name, "log")
        defaults = ["--port", "0", "--metrics-port", "0", "--socket", f"{self._folder.name}/socket"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, *COMMAND, "serve", *defaults, *map(str, arguments)],
                stdout=log,
                stderr=log,
                env=environment(**env or {}),
            )
        try:
            wait_until(lambda: self.process.poll() is not None or READY.search(self.log), 240)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.close()
            raise
        self.address, self.metrics_url, socket = READY.search(self.log).groups()
        self.socket = Path(socket)
        self.http_url = (found := re.search(r"HTTP is at (\S+)", self.log)) and found[1]
        self.port = int(self.address.rpartition(":")[2])

    @property
    def log(self):
        return self._log.read_text()

    def front_ends(self):
        """The processes of `--workers`."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):  # it has ended
                if "clinfer_server.serving.front_end.process" in child.cmdline():
                    found.append(child)
        return found

    def connect(self, **options):
        return clinfer.connect(self.address, **options)

    def scrape(self, headers=None):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(
            urllib.request.Request(self.metrics_url, headers=headers or {}), timeout=30
        ) as reply:
            return reply.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples of that name that have these labels."""
        samples = (s for family in text_string_to_metric_families(self.scrape()) for s in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    @contextmanager
    def frozen(self):
        """It answers nothing until the block ends."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    def close(self):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
