"""Subprocesses for tests, among them real servers on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Variables for a process that compiles kernels into its own cache, and runs them on small inputs.
FAST_COMPILATION = {"NUMBA_OPT": "0"}

# A preamble for a script: the hook stops each attempt before it is made.
NO_NETWORK = """
import socket, sys
def reject_network_access(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect", "socket.gethostbyname"):
        caller = sys._getframe(1)
        while caller and caller.f_code.co_name != "is_online":  # Ultralytics' connectivity probe
            caller = caller.f_back
        print("PROBED" if caller else "WENT ONLINE", arguments)
        raise OSError("no network")
sys.addaudithook(reject_network_access)
def is_online():  # verifies the hook; only some releases of Ultralytics probe on import
    try:
        socket.getaddrinfo("127.0.0.1", 0)
    except OSError:
        print("NETWORK HOOK IS ACTIVE")
is_online()
"""


def copy_compiled_kernels(site_packages):
    """Copy the checkout's Numba cache, whose entries are valid for every copy of their source files."""
    for path in ROOT.glob("yolo_postopt/**/__pycache__/*.nb[ci]"):
        destination = site_packages / path.relative_to(ROOT)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, destination)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def run_process(*argv, port=None, **options):
    """Start a process group, wait until `port` is open, and kill the group on exit."""
    options.setdefault("stdout", subprocess.DEVNULL)
    process = subprocess.Popen(list(map(str, argv)), stderr=subprocess.STDOUT, start_new_session=True, **options)
    try:
        wait_until(lambda: port is None or is_listening(port) or process.poll() is not None)
        yield process
    finally:
        kill(process)
