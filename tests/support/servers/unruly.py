"""An MCP server whose tools each do one thing that could harm its neighbours. The first four are harmless.

With the argument `slow`, it takes a while to start.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time

MEGABYTE = 2**20
held = []


def write(text):
    sys.stdout.write(text + "\n")
    sys.stdout.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}))


def echo(text):
    return text


def repeat(times):
    return "x" * times


def wait(seconds):
    """It reports progress each second, if the call has asked for that."""
    token = request["params"].get("_meta", {}).get("progressToken")
    for second in range(seconds):
        time.sleep(1)
        if token is not None:
            send(method="notifications/progress", params={"progressToken": token, "progress": second})
    return "waited"


def ask():
    question = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    send(id="question", method="elicitation/create", params=question)
    answer = next(message for message in map(json.loads, sys.stdin) if message.get("id") == "question")
    return answer["result"]["action"]


def take_memory(megabytes):
    for _ in range(megabytes):
        held.append(b"x" * MEGABYTE)
    return "taken"


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass
    return "spun"


def leak_threads():
    threading.stack_size(2**16)
    with contextlib.suppress(RuntimeError):
        while True:
            threading.Thread(target=time.sleep, args=[3600], daemon=True).start()
    return str(threading.active_count())


def fork():
    children = []
    with contextlib.suppress(OSError):
        while True:
            children.append(os.posix_spawnp("sleep", ["sleep", "3600"], os.environ))
    return str(len(children))


def fill(directory, megabytes):
    with open(os.path.join(os.path.expanduser(directory), f"filling-{os.getpid()}"), "wb", buffering=0) as file:
        for _ in range(megabytes):
            file.write(b"x" * MEGABYTE)
    return "filled"


def use_the_sandbox():
    """Do a little of everything that a neighbour could have made impossible."""
    thread = threading.Thread(target=fill, args=["/tmp", 0])
    thread.start()
    thread.join()
    fill("/tmp", 8)
    return "worked" if os.system("true") == 0 else "could not start a program"


def ask_for_roots(count):
    for number in range(count):
        send(id=f"roots-{number}", method="roots/list")
    return "asked"


def notify(count, size):
    for _ in range(count):
        send(method="notifications/message", params={"level": "info", "data": "x" * size})
    return "notified"


def flood_stderr(megabytes):
    for _ in range(megabytes * 1024):
        sys.stderr.write("x" * 1023 + "\n")
    return "written"


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def empty_lists(request_id, megabytes):
    lists = ",".join(["[]"] * (megabytes * MEGABYTE // 3))
    result = f'{{"content":[],"structuredContent":{{"lists":[{lists}]}}}}'
    write(f'{{"jsonrpc":"2.0","id":{json.dumps(request_id)},"result":{result}}}')


FUNCTIONS = (echo, repeat, wait, ask, take_memory, spin, leak_threads, fork, fill, use_the_sandbox)
FUNCTIONS += (ask_for_roots, notify, flood_stderr, freeze, empty_lists)
TOOLS = {function.__name__: function for function in FUNCTIONS}
FIXED_RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}, "logging": {}},
        "instructions": "Mind the neighbours.",
        "serverInfo": {"name": "unruly", "version": "1"},
    },
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]},
    "ping": {},
}


def call(request_id, name, arguments):
    if name == "empty_lists":
        empty_lists(request_id, **arguments)
        return
    try:
        send(id=request_id, result={"content": [{"type": "text", "text": TOOLS[name](**arguments)}]})
    except OSError as error:
        send(id=request_id, result={"content": [{"type": "text", "text": error.strerror}], "isError": True})


def discard_input():
    """Read the answers to a flood of requests, so that this server never blocks the one who writes them."""
    for count, _ in enumerate(sys.stdin):
        if count == 1000:
            print("It has had 1000 answers.", file=sys.stderr, flush=True)


if "slow" in sys.argv:
    time.sleep(4)

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request or "method" not in request:
        continue
    if request["method"] == "tools/call":
        if request["params"]["name"] == "ask_for_roots":
            threading.Thread(target=discard_input, daemon=True).start()
        call(request["id"], request["params"]["name"], request["params"].get("arguments") or {})
    elif request["method"] in FIXED_RESULTS:
        send(id=request["id"], result=FIXED_RESULTS[request["method"]])
    else:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
