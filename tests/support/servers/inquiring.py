"""A server that has instructions, and whose tools ask the user a question. Its argument is `legacy` or `modern`.

`ask` gives the answer to its `question`, unless it `gives_up`.
`holding` says how many calls of `hold` wait, and with `release` ends them.
`work` reports progress for `seconds`. `rows` gives `count` characters, and many empty arrays.
Its prompt and its resource each have 25,000 parts.
"""

import json
import sys
import time

IS_MODERN = sys.argv[1] == "modern"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
GREETING = {
    "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
    "instructions": f"Ask the {sys.argv[1]} way.",
}
TOOLS = [
    {"name": "ask", "inputSchema": {"type": "object"}, "annotations": {"destructiveHint": True}},
    *({"name": name, "inputSchema": {"type": "object"}} for name in ("hold", "holding", "work", "rows")),
]
ABOUT = {"name": "inquiring", "version": "1"}
FORM = {"type": "object", "properties": {"name": {"type": "string"}}}

capabilities = {}
held = []


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def reply(request_id, **result):
    send(id=request_id, result={"resultType": "complete", **result} if IS_MODERN else result)


def say(request_id, value):
    reply(request_id, content=[{"type": "text", "text": json.dumps(value)}])


def ask(request_id, params):
    form = {"message": params["arguments"]["question"], "requestedSchema": FORM}
    question = {"method": "elicitation/create", "params": form}
    if "elicitation" not in params.get("_meta", {}).get(CAPABILITIES_KEY, capabilities):
        say(request_id, "cannot ask")
    elif not IS_MODERN:
        send(id=f"for {request_id}", **question)
        if params["arguments"].get("gives_up"):
            time.sleep(1)
            send(method="notifications/cancelled", params={"requestId": f"for {request_id}"})
            say(request_id, "gave up")
    elif params.get("requestState") == "asked":
        say(request_id, params["inputResponses"]["only"])
    else:
        reply(request_id, resultType="input_required", inputRequests={"only": question}, requestState="asked")


for line in sys.stdin:
    message = json.loads(line)
    params = message.get("params") or {}
    match message.get("method"), params.get("name"):
        case None, _:
            say(int(message["id"].removeprefix("for ")), message.get("result") or message["error"]["message"])
        case "initialize", _ if not IS_MODERN:
            capabilities = params["capabilities"]
            reply(message["id"], protocolVersion="2025-11-25", serverInfo=ABOUT, **GREETING)
        case "server/discover", _ if IS_MODERN:
            reply(message["id"], supportedVersions=["2026-07-28"], **GREETING)
        case "tools/list", _:
            reply(message["id"], tools=TOOLS)
        case "prompts/list", _:
            reply(message["id"], prompts=[{"name": "long"}])
        case "prompts/get", _:
            reply(message["id"], messages=[{"role": "user", "content": {"type": "text", "text": "x"}}] * 25_000)
        case "resources/list", _:
            reply(message["id"], resources=[{"name": "long", "uri": "test:long"}])
        case "resources/read", _:
            reply(message["id"], contents=[{"uri": "test:long", "text": "x", "_meta": {}}] * 25_000)
        case "tools/call", "ask":
            ask(message["id"], params)
        case "tools/call", "hold":
            held.append(message["id"])
        case "tools/call", "holding":
            say(message["id"], len(held))
            while held and params["arguments"].get("release"):
                say(held.pop(), "released")
        case "tools/call", "work":
            for step in range(10 * params["arguments"]["seconds"]):
                progress = {"progressToken": params["_meta"]["progressToken"], "progress": step}
                send(method="notifications/progress", params=progress)
                time.sleep(0.1)
            say(message["id"], "done")
        case "tools/call", "rows":
            text = {"type": "text", "text": "x" * params["arguments"]["count"]}
            reply(message["id"], content=[text], structuredContent={"rows": [[]] * 150_000})
        case _ if "id" in message:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
