"""Measures the calls of a server that does nothing else, and what it costs the daemon to keep many processes."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import psutil

from benchmarks.clients import Client, StdioClient, WebSocketClient, check_echo_reply, echo_request
from benchmarks.contenders import SERVERS, SYSTEM_PYTHON, Boxd, LangBotBox, keep_open, resident_mb, start_mcp_proxy
from benchmarks.results import Result, measure_in_turns, wait_until_quiet

SMALL_TEXT = "A sentence of the length that a small call has."
LARGE_TEXT_CHARS = 16 * 2**20
CALLS_IN_FLIGHT = 32
THROUGHPUT_CALLS = 10_000
FEW_PROCESSES = 20
MANY_PROCESSES = 200
IDLE_SEC = 40


def measure_relay(stack: ExitStack) -> Iterator[Result]:
    """Measure the latency and the throughput of the WebSocket relay."""
    boxd = Boxd(stack)
    boxd_client = keep_open(stack, boxd.connect_relay(boxd.add_server("echo.py")))
    langbot_client = keep_open(stack, LangBotBox(stack).connect_relay())
    clients = {"boxd": boxd_client, "langbot": langbot_client}
    wait_until_quiet()

    p50 = measure_in_turns(20, {name: partial(_time_round_trips, [client], 500) for name, client in clients.items()})
    yield Result(
        "Relay round trip, p50",
        "µs",
        p50["boxd"],
        target=0.5,
        baseline_name="LangBot Box",
        baseline_value=p50["langbot"],
    )

    yield _compare_throughput(f"Relay, {CALLS_IN_FLIGHT} in flight", clients, batch_writes=True, target=1.5)
    yield _compare_throughput("The same, one write a call", clients, batch_writes=False, target=None)

    direct_client = keep_open(stack, StdioClient(SYSTEM_PYTHON, SERVERS / "echo.py"))
    yield _compare_large_message({"boxd": boxd_client, "pipes": direct_client})


def measure_http(stack: ExitStack) -> Iterator[Result]:
    """Measure the latency of Streamable HTTP."""
    boxd = Boxd(stack)
    server = boxd.add_server("echo.py")
    proxy_client = start_mcp_proxy(stack)
    clients = {"boxd": keep_open(stack, boxd.connect_http(server)), "proxy": keep_open(stack, proxy_client)}

    p50 = measure_in_turns(20, {name: partial(_time_round_trips, [client], 100) for name, client in clients.items()})
    yield Result(
        "Streamable HTTP round trip, p50",
        "µs",
        p50["boxd"],
        target=1.1,
        baseline_name="mcp-proxy",
        baseline_value=p50["proxy"],
    )


def measure_memory(stack: ExitStack) -> Iterator[Result]:
    """Measure the daemon's memory while it relays for ten processes."""
    boxd = Boxd(stack)
    server = boxd.add_server("echo.py")
    langbot = LangBotBox(stack)
    for _ in range(10):
        boxd_client = keep_open(stack, boxd.connect_relay(server))
        langbot_client = keep_open(stack, langbot.connect_relay())
        _time_round_trips([boxd_client, langbot_client], 200)

    def compare(measure: str, kind: str, target: float | None) -> Result:
        boxd_mb = resident_mb(boxd.process, kind)
        langbot_mb = resident_mb(langbot.process, kind)
        return Result(measure, "MB", boxd_mb, target, baseline_name="LangBot Box", baseline_value=langbot_mb)

    yield compare("Resident memory (RSS), 10 processes", "rss", target=0.35)
    yield compare("The same as PSS", "pss", target=None)


def measure_scale(stack: ExitStack) -> Iterator[Result]:
    """Compare a daemon that has many processes with one that has few. Both run at once, so that they can take turns."""
    small_daemon = Boxd(stack)
    small_server = small_daemon.add_server("echo.py")
    large_daemon = Boxd(stack)
    large_server = large_daemon.add_server("echo.py")

    few_clients = _open_clients(stack, small_daemon, small_server, FEW_PROCESSES, already_open=[])
    small_mb = resident_mb(small_daemon.process)
    many_clients = _open_clients(stack, large_daemon, large_server, MANY_PROCESSES, already_open=few_clients)
    large_mb = resident_mb(large_daemon.process)
    idle_percent = _idle_cpu_percent(large_daemon, few_clients + many_clients)

    # On both daemons, the calls go to the same number of processes.
    sampled_clients = many_clients[:: MANY_PROCESSES // FEW_PROCESSES]
    contenders = {
        "few": partial(_time_round_trips, few_clients, 500),
        "many": partial(_time_round_trips, sampled_clients, 500),
    }
    p50 = measure_in_turns(20, contenders)
    yield Result(
        f"Round trip with {MANY_PROCESSES} processes, p50",
        "µs",
        p50["many"],
        target=1.2,
        baseline_name=f"with {FEW_PROCESSES}",
        baseline_value=p50["few"],
    )

    mb_per_process = (large_mb - small_mb) / (MANY_PROCESSES - FEW_PROCESSES)
    yield Result("Daemon memory for each process more", "MB", mb_per_process, target=0.5)
    yield Result(f"Idle CPU with {MANY_PROCESSES} processes", "%", idle_percent, target=1)


def _time_round_trips(clients: Sequence[Client], count: int, text: str = SMALL_TEXT) -> list[float]:
    """Make `count` calls, with each client in turn.

    Return the microseconds that each took, from the first byte of its request to the last byte of its reply.
    """
    times = []
    for request_id in range(count):
        client = clients[request_id % len(clients)]
        request = echo_request(request_id, text)

        began = time.perf_counter()
        reply = client.request(request)
        times.append((time.perf_counter() - began) * 1e6)

        check_echo_reply(reply, request_id, text)
    return times


def _calls_per_second(client: Client, *, batch_writes: bool) -> float:
    """Return the rate of calls when each reply is followed at once by a new request."""
    requests = [echo_request(request_id, SMALL_TEXT) for request_id in range(THROUGHPUT_CALLS)]
    replies = []
    sent_count = 0

    began = time.perf_counter()
    while len(replies) < THROUGHPUT_CALLS:
        batch = requests[sent_count : len(replies) + CALLS_IN_FLIGHT]
        if batch and batch_writes:
            client.send(batch)
        else:
            for request in batch:
                client.send([request])
        sent_count += len(batch)
        replies += client.receive()
    elapsed_sec = time.perf_counter() - began

    for request_id, reply in enumerate(replies):
        check_echo_reply(reply, request_id, SMALL_TEXT)
    return THROUGHPUT_CALLS / elapsed_sec


def _compare_throughput(
    measure: str, clients: dict[str, Client], *, batch_writes: bool, target: float | None
) -> Result:
    contenders = {
        name: partial(_calls_per_second, client, batch_writes=batch_writes) for name, client in clients.items()
    }
    rates = measure_in_turns(10, contenders)
    return Result(
        measure,
        "calls/s",
        rates["boxd"],
        target=target,
        baseline_name="LangBot Box",
        baseline_value=rates["langbot"],
        higher_is_better=True,
    )


def _compare_large_message(clients: dict[str, Client]) -> Result:
    repeats = LARGE_TEXT_CHARS // len(SMALL_TEXT) + 1
    text = (SMALL_TEXT * repeats)[:LARGE_TEXT_CHARS]

    contenders = {name: partial(_time_round_trips, [client], 1, text) for name, client in clients.items()}
    p50 = measure_in_turns(15, contenders)
    return Result(
        "16 MiB message, round trip",
        "ms",
        p50["boxd"] / 1000,
        target=2,
        baseline_name="direct pipes",
        baseline_value=p50["pipes"] / 1000,
    )


def _open_clients(
    stack: ExitStack, boxd: Boxd, server: str, count: int, already_open: list[WebSocketClient]
) -> list[WebSocketClient]:
    """Open clients, each with a process of its own. That takes long, so all open clients answer pings meanwhile."""
    clients = []
    for _ in range(count):
        client = keep_open(stack, boxd.connect_relay(server))
        _time_round_trips([client], 20)
        clients.append(client)
        _answer_pings(already_open + clients)
    return clients


def _idle_cpu_percent(boxd: Boxd, clients: list[WebSocketClient]) -> float:
    """Return how much CPU the daemon uses while its clients only answer pings."""
    process = psutil.Process(boxd.process.pid)
    # Each call of `cpu_percent` gives the usage since the call before it.
    process.cpu_percent()
    for _ in range(IDLE_SEC):
        time.sleep(1)
        _answer_pings(clients)
    return process.cpu_percent()


def _answer_pings(clients: list[WebSocketClient]) -> None:
    for client in clients:
        client.answer_pings()
