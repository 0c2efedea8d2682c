"""The part of a chat back end that deals with tools. It needs only Python, BOXD_URL and an agent's BOXD_TOKEN.

    python backend.py [openai|anthropic|gemini]...

A real one sends `tools(provider)` with each request to its model, and passes the model's reply to `answer`. This one
takes the replies from replies.json, so that it runs without a provider's key.
"""

import json
import os
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def boxd(path: str, body: Json | None = None) -> Json:
    headers = {"Authorization": f"Bearer {os.environ['BOXD_TOKEN']}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(os.environ["BOXD_URL"] + path, data, headers)) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as refusal:
        sys.exit("{message} {hint}".format(**json.load(refusal)["error"]))


def tools(provider: str) -> list[Json]:
    """For the `tools` of a request to the model. A server that is slow or broken is left out, with a warning."""
    found = boxd(f"/v1/tools?format={provider}")
    for warning in found["warnings"]:
        print(f"warning: {warning!a}", file=sys.stderr)
    return found["tools"]


def answer(provider: str, reply: Json) -> list[Json]:
    """Run the tools that the model's reply calls. Gives the messages to add to the conversation after that reply."""
    if provider == "openai":
        calls = reply.get("tool_calls") or []
    elif provider == "anthropic":
        calls = [block for block in reply["content"] if block["type"] == "tool_use"]
    else:
        calls = [part for part in reply["parts"] if "functionCall" in part]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(partial(boxd, f"/v1/tools/call?format={provider}"), calls))
    if provider == "openai" or not results:
        return results
    return [{"role": "user", "content" if provider == "anthropic" else "parts": results}]


if __name__ == "__main__":
    boxd("/v1/tools?wait=300")  # Once, so that the first conversation finds the servers installed.
    replies = json.loads(Path(__file__).with_name("replies.json").read_bytes())
    for name in sys.argv[1:] or replies:
        print(json.dumps({"provider": name, "tools": tools(name), "messages": answer(name, replies[name])}))
