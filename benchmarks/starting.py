"""Measures the time from asking for a server to its first tool result."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.clients import Client, StdioClient
from benchmarks.contenders import SDK_REQUIREMENT, SERVERS, SYSTEM_PYTHON, Boxd, install_in_venv, temporary_directory
from benchmarks.results import Result, measure_in_turns, time_first_result, wait_until_quiet
from boxd.model.config import InstallConfig
from boxd.provision.install.context import SCRATCH
from boxd.provision.install.settings import install_settings
from tests.support.harness import eventually, write
from tests.support.images import PYTHON_IMAGE

# The project of the SDK's server has these files beside its script.
SDK_FILES = {"requirements.txt": SDK_REQUIREMENT}


def measure_start(stack: ExitStack) -> Iterator[Result]:
    """Compare the start of an installed server with that of the same server outside any sandbox, which is "bare"."""
    docker = Boxd(stack)
    bubblewrap = Boxd(stack, "bubblewrap")
    warm_server = docker.add_server("sdk.py", SDK_FILES, warm=1)
    cold_server = docker.add_server("sdk.py", SDK_FILES, warm=0)
    bubblewrap_server = bubblewrap.add_server("sdk.py", SDK_FILES)
    docker.prepare(cold_server)
    bubblewrap.prepare(bubblewrap_server)

    # Each comparison has its own rounds, so that the machine changes little between boxd's turn and the bare server's.
    image_python = install_in_venv(SDK_REQUIREMENT, SYSTEM_PYTHON) / "python"
    yield from _compare_warm_start(docker, warm_server, image_python)

    # Under bubblewrap, a server runs on the daemon's own Python.
    daemon_python = install_in_venv(SDK_REQUIREMENT) / "python"
    yield _compare_cold_start("First result, not warm", docker, cold_server, image_python, target=1.15)
    yield _compare_cold_start("The same on bubblewrap", bubblewrap, bubblewrap_server, daemon_python, target=1.05)


def measure_install(stack: ExitStack) -> Iterator[Result]:
    """Compare the first start of a server on a new daemon with venv and pip in a container."""
    connect_with_pip = _prepare_pip_install(stack)
    contenders = {"boxd": _time_install_with_boxd, "pip": partial(time_first_result, connect_with_pip)}
    median_ms = measure_in_turns(3, contenders, wait_for_quiet=True)
    yield Result(
        "First result with nothing installed",
        "ms",
        median_ms["boxd"],
        target=0.5,
        baseline_name="venv and pip",
        baseline_value=median_ms["pip"],
    )


def measure_edit(stack: ExitStack) -> Iterator[Result]:
    """Measure how much longer a start takes after one file of a large project has changed."""
    boxd = Boxd(stack)
    modules = {f"package{number // 100}/module{number}.py": "value = 0\n" * 100 for number in range(10_000)}
    project = boxd.make_project("echo.py", modules)
    server = boxd.add_project(project)
    connect = partial(boxd.connect_relay, server)
    edit_numbers = itertools.count()

    def time_start_after_edit() -> float:
        edited_text = f"value = {next(edit_numbers)}\n" + "value = 0\n" * 99
        write(project, {"package50/module5000.py": edited_text})
        wait_until_quiet()
        return time_first_result(connect)

    contenders = {"unchanged": partial(time_first_result, connect), "edited": time_start_after_edit}
    median_ms = measure_in_turns(9, contenders, wait_for_quiet=True)
    measure = f"What an edit adds to a restart of {median_ms['unchanged']:.0f} ms, with 10,000 files"
    yield Result(measure, "ms", median_ms["edited"] - median_ms["unchanged"], target=500)

    boxd.request("PATCH", f"/v1/servers/{server}", {"warm": 1})
    median_ms = measure_in_turns(9, {"warm": partial(_time_warm_start, boxd, server, connect)})
    yield Result("First result in that project, `warm = 1`", "ms", median_ms["warm"])


def measure_sessions(stack: ExitStack) -> Iterator[Result]:
    """Measure what a session of its own, and its network, add to the start of a server."""
    boxd = Boxd(stack)
    boxes = {
        "an open session": {},
        "a private session": {"session": "private"},
        "one with the network": {"session": "private", "network": "on"},
        "one with a host list": {"session": "private", "network": ["example.test"]},
    }

    contenders = {}
    for description, box in boxes.items():
        server = boxd.add_server("echo.py", box=box)
        contenders[description] = partial(time_first_result, partial(boxd.connect_relay, server))

    for description, median_ms in measure_in_turns(7, contenders, wait_for_quiet=True).items():
        yield Result(f"First result of the echo server in {description}", "ms", median_ms)


def _time_bare_start(python: Path) -> float:
    return time_first_result(partial(StdioClient, python, SERVERS / "sdk.py"))


def _time_warm_start(boxd: Boxd, server: str, connect: Callable[[], Client]) -> float:
    eventually(lambda: boxd.status(server)["warm"])
    wait_until_quiet()
    return time_first_result(connect)


def _compare_warm_start(boxd: Boxd, server: str, bare_python: Path) -> Iterator[Result]:
    connect_by_relay = partial(boxd.connect_relay, server)
    connect_by_run = partial(StdioClient, *boxd.program, "run", server, env=boxd.env)
    contenders = {
        "bare": partial(_time_bare_start, bare_python),
        "relay": partial(_time_warm_start, boxd, server, connect_by_relay),
        "run": partial(_time_warm_start, boxd, server, connect_by_run),
    }
    median_ms = measure_in_turns(9, contenders, wait_for_quiet=True)

    baseline = {"baseline_name": "bare", "baseline_value": median_ms["bare"]}
    yield Result("First result, `warm = 1`", "ms", median_ms["relay"], target=0.1, **baseline)
    yield Result("`boxd run NAME`, `warm = 1`", "ms", median_ms["run"], target=0.3, **baseline)


def _compare_cold_start(measure: str, boxd: Boxd, server: str, bare_python: Path, target: float) -> Result:
    contenders = {
        "boxd": partial(time_first_result, partial(boxd.connect_relay, server)),
        "bare": partial(_time_bare_start, bare_python),
    }
    median_ms = measure_in_turns(60, contenders, wait_for_quiet=True)
    return Result(measure, "ms", median_ms["boxd"], target, baseline_name="bare", baseline_value=median_ms["bare"])


def _time_install_with_boxd() -> float:
    """Time the first result on a new daemon, whose caches are empty."""
    with ExitStack() as stack:
        boxd = Boxd(stack)
        server = boxd.add_server("sdk.py", SDK_FILES)
        return time_first_result(partial(boxd.connect_relay, server))


def _prepare_pip_install(stack: ExitStack) -> Callable[[], Client]:
    """Return a function that installs and runs the SDK's server in a new container, with the index that boxd uses."""
    settings = install_settings(InstallConfig(), os.environ).for_python()
    files = {**settings.files, **SDK_FILES, "server.py": (SERVERS / "sdk.py").read_bytes()}
    project = write(temporary_directory(stack), files)

    steps = [
        "python3 -m venv /tmp/v",
        "/tmp/v/bin/pip install -r requirements.txt >&2",
        "exec /tmp/v/bin/python server.py",
    ]
    options = ["--rm", "--interactive", f"--volume={project}:{SCRATCH}:ro", f"--workdir={SCRATCH}"]
    options += [f"--env={name}" for name in (*settings.env, "NETRC")]
    env = os.environ | settings.env | {"NETRC": f"{SCRATCH}/.netrc"}
    return partial(StdioClient, "docker", "run", *options, PYTHON_IMAGE, "sh", "-c", " && ".join(steps), env=env)
