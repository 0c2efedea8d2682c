"""From asking for a server to its first tool result."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.clients import Client, Pipes
from benchmarks.contenders import SDK, SERVERS, SYSTEM_PYTHON, Boxd, environment, scratch
from benchmarks.results import Result, in_turns, to_first_result, until_quiet
from boxd.model.config import InstallConfig
from boxd.provision.install.context import SCRATCH
from boxd.provision.install.settings import install_settings
from tests.support.harness import eventually, write
from tests.support.images import PYTHON_IMAGE

NEEDS = {"requirements.txt": SDK}


def _when_warm(boxd: Boxd, name: str, connect: Callable[[], Client]) -> float:
    eventually(lambda: boxd.status(name)["warm"])
    until_quiet()
    return to_first_result(connect)


def start(stack: ExitStack) -> Iterator[Result]:
    docker, bubblewrap = Boxd(stack), Boxd(stack, "bubblewrap")
    (warm, _), (cold, _) = (docker.add_server("sdk.py", NEEDS, warm=count) for count in (1, 0))
    wrapped, _ = bubblewrap.add_server("sdk.py", NEEDS)
    docker.prepare(cold)
    bubblewrap.prepare(wrapped)

    when_warm = partial(_when_warm, docker, warm)

    def bare(python: str | Path) -> Callable[[], float]:
        return partial(to_first_result, partial(Pipes, python, SERVERS / "sdk.py"))

    # Each set has its own turns, so that the machine changes little between a contender and its rival.
    as_in_the_image = bare(environment(SDK, SYSTEM_PYTHON) / "python")
    by_relay, by_run = partial(docker.relay, warm), partial(Pipes, *docker.program, "run", warm, env=docker.env)
    contenders = {"bare": as_in_the_image, "relay": partial(when_warm, by_relay), "run": partial(when_warm, by_run)}
    took = in_turns(9, contenders, is_quiet=True)
    yield Result("First result, `warm = 1`", "ms", took["relay"], 0.1, "bare", took["bare"])
    yield Result("`boxd run NAME`, `warm = 1`", "ms", took["run"], 0.3, "bare", took["bare"])
    for measure, connect, rival, bound in (
        ("First result, not warm", partial(docker.relay, cold), as_in_the_image, 1.15),
        ("The same on bubblewrap", partial(bubblewrap.relay, wrapped), bare(environment(SDK) / "python"), 1.05),
    ):
        took = in_turns(60, {"boxd": partial(to_first_result, connect), "bare": rival}, is_quiet=True)
        yield Result(measure, "ms", took["boxd"], bound, "bare", took["bare"])


def install(stack: ExitStack) -> Iterator[Result]:
    def with_boxd() -> float:
        with ExitStack() as own:
            boxd = Boxd(own)
            return to_first_result(partial(boxd.relay, boxd.add_server("sdk.py", NEEDS)[0]))

    settings = install_settings(InstallConfig(), os.environ).for_python()
    home = write(scratch(stack), {**settings.files, **NEEDS, "server.py": (SERVERS / "sdk.py").read_bytes()})
    steps = (
        "python3 -m venv /tmp/v && /tmp/v/bin/pip install -r requirements.txt >&2 && exec /tmp/v/bin/python server.py"
    )
    options = ["--rm", "--interactive", f"--volume={home}:{SCRATCH}:ro", f"--workdir={SCRATCH}"]
    options += [f"--env={name}" for name in (*settings.env, "NETRC")]
    env = os.environ | settings.env | {"NETRC": f"{SCRATCH}/.netrc"}
    by_hand = partial(Pipes, "docker", "run", *options, PYTHON_IMAGE, "sh", "-c", steps, env=env)
    took = in_turns(3, {"boxd": with_boxd, "pip": partial(to_first_result, by_hand)}, is_quiet=True)
    yield Result("First result with nothing installed", "ms", took["boxd"], 0.5, "venv and pip", took["pip"])


def edit(stack: ExitStack) -> Iterator[Result]:
    boxd, edits = Boxd(stack), itertools.count()
    modules = {f"package{number // 100}/module{number}.py": "value = 0\n" * 100 for number in range(10_000)}
    name, project = boxd.add_server("echo.py", modules)

    def restart(*, edited: bool) -> float:
        if edited:
            write(project, {"package50/module5000.py": f"value = {next(edits)}\n" + "value = 0\n" * 99})
            until_quiet()
        return to_first_result(partial(boxd.relay, name))

    took = in_turns(9, {edited: partial(restart, edited=edited) for edited in (False, True)}, is_quiet=True)
    measure = f"What an edit adds to a restart of {took[False]:.0f} ms, with 10,000 files"
    yield Result(measure, "ms", took[True] - took[False], 500)
    boxd.request("PATCH", f"/v1/servers/{name}", {"warm": 1})
    took = in_turns(9, {"warm": partial(_when_warm, boxd, name, partial(boxd.relay, name))})
    yield Result("First result in that project, `warm = 1`", "ms", took["warm"])


def sessions(stack: ExitStack) -> Iterator[Result]:
    boxd, private = Boxd(stack), {"session": "private"}
    kinds = {
        "an open session": {},
        "a private session": private,
        "one with the network": private | {"network": "on"},
        "one with a host list": private | {"network": ["example.test"]},
    }
    names = {kind: boxd.add_server("echo.py", box=box)[0] for kind, box in kinds.items()}
    contenders = {kind: partial(to_first_result, partial(boxd.relay, name)) for kind, name in names.items()}
    for kind, took in in_turns(7, contenders, is_quiet=True).items():
        yield Result(f"First result of the echo server in {kind}", "ms", took)
