"""Calls of a server that does nothing else, and what it costs to keep many."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial

import psutil

from benchmarks.clients import Client, Pipes, call, check
from benchmarks.contenders import SERVERS, SYSTEM_PYTHON, Boxd, LangBotBox, mcp_proxy, resident_mb
from benchmarks.results import Result, in_turns, until_quiet

TEXT = "A sentence of the length that a small call has."
IN_FLIGHT = 32
IDLE_SEC = 40


def round_trips(clients: Sequence[Client], count: int, text: str = TEXT) -> list[float]:
    """In microseconds, from the request's first byte to the reply's last. The clients take turns."""
    times = []
    for number in range(count):
        client, request = clients[number % len(clients)], call(number, text)
        began = time.perf_counter()
        reply = client.ask(request)
        times.append((time.perf_counter() - began) * 1e6)
        check(reply, number, text)
    return times


def calls_a_second(client: Client, *, together: bool, count: int = 10_000) -> float:
    requests, replies = [call(number, TEXT) for number in range(count)], []
    began, sent = time.perf_counter(), 0
    while len(replies) < count:
        if more := requests[sent : len(replies) + IN_FLIGHT]:
            for batch in [more] if together else [[each] for each in more]:
                client.send(batch)
            sent += len(more)
        replies += client.receive()
    took = time.perf_counter() - began
    for number, reply in enumerate(replies):
        check(reply, number, TEXT)
    return count / took


def opened(stack: ExitStack, client: Client) -> Client:
    return stack.enter_context(closing(client)).first_result()


def echo_on_boxd(stack: ExitStack) -> tuple[Boxd, str]:
    boxd = Boxd(stack)
    return boxd, boxd.add_server("echo.py")[0]


def relay(stack: ExitStack) -> Iterator[Result]:
    boxd, name = echo_on_boxd(stack)
    clients = {"boxd": opened(stack, boxd.relay(name)), "langbot": opened(stack, LangBotBox(stack).relay())}
    until_quiet()
    p50 = in_turns(20, {key: partial(round_trips, [client], 500) for key, client in clients.items()})
    yield Result("Relay round trip, p50", "µs", p50["boxd"], 0.5, "LangBot Box", p50["langbot"])
    for measure, together, bound in (
        (f"Relay, {IN_FLIGHT} in flight", True, 1.5),
        ("The same, one write a call", False, None),
    ):
        rate = in_turns(10, {key: partial(calls_a_second, each, together=together) for key, each in clients.items()})
        yield Result(measure, "calls/s", rate["boxd"], bound, "LangBot Box", rate["langbot"], is_a_floor=True)
    clients = {"boxd": clients["boxd"], "pipes": opened(stack, Pipes(SYSTEM_PYTHON, SERVERS / "echo.py"))}
    text = (TEXT * (2**24 // len(TEXT) + 1))[: 2**24]
    p50 = in_turns(15, {key: partial(round_trips, [client], 1, text) for key, client in clients.items()})
    yield Result("16 MiB message, round trip", "ms", p50["boxd"] / 1000, 2, "direct pipes", p50["pipes"] / 1000)


def http(stack: ExitStack) -> Iterator[Result]:
    boxd, name = echo_on_boxd(stack)
    proxy = mcp_proxy(stack)
    clients = {"boxd": opened(stack, boxd.streamable(name)), "proxy": opened(stack, proxy)}
    p50 = in_turns(20, {key: partial(round_trips, [client], 100) for key, client in clients.items()})
    yield Result("Streamable HTTP round trip, p50", "µs", p50["boxd"], 1.1, "mcp-proxy", p50["proxy"])


def memory(stack: ExitStack) -> Iterator[Result]:
    (boxd, name), langbot = echo_on_boxd(stack), LangBotBox(stack)
    for _ in range(10):
        round_trips([opened(stack, boxd.relay(name)), opened(stack, langbot.relay())], 200)
    for measure, kind, bound in ("Resident memory (RSS), 10 processes", "rss", 0.35), ("The same as PSS", "pss", None):
        ours, theirs = resident_mb(boxd.process, kind), resident_mb(langbot.process, kind)
        yield Result(measure, "MB", ours, bound, "LangBot Box", theirs)


def scale(stack: ExitStack) -> Iterator[Result]:
    """Two daemons, so that they can take turns. On each, the calls go round 20 of the processes."""
    daemons, clients, everyone, resident = {count: echo_on_boxd(stack) for count in (20, 200)}, {}, [], {}
    for count, (boxd, name) in daemons.items():
        for _ in range(count):
            everyone.append(opened(stack, boxd.relay(name)))
            round_trips(everyone[-1:], 20)
            for client in everyone:
                client.answer_pings()
        clients[count], resident[count] = everyone[-count :: count // 20], resident_mb(boxd.process)
    daemon = psutil.Process(daemons[200][0].process.pid)
    daemon.cpu_percent()
    for _ in range(IDLE_SEC):
        time.sleep(1)
        for client in everyone:
            client.answer_pings()
    idle = daemon.cpu_percent()
    p50 = in_turns(20, {count: partial(round_trips, some, 500) for count, some in clients.items()})
    yield Result("Round trip with 200 processes, p50", "µs", p50[200], 1.2, "with 20", p50[20])
    yield Result("Daemon memory for each process more", "MB", (resident[200] - resident[20]) / 180, 0.5)
    yield Result("Idle CPU with 200 processes", "%", idle, 1)
