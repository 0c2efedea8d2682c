"""A server of MCP 2025-06-18 whose results are large, in several shapes, and which can flood its client."""

import json
import sys
import zlib

# Each is repeated between its two ends.
SHAPES = {
    "text": (b'{"a":"', b"words, ", b'"}'),
    "escapes": (b'{"a":"', b'\\"\\ud83d\\ude00\xc3\xa9\\\\', b'"}'),
    "arrays": (b'{"a":[', b"[],", b"[]]}"),
    "strings": (b'{"a":[', b'"",', b'""]}'),
    "keys": (b"{", b'"a":0,', b'"a":0}'),
    "nested": (b'{"a":[', b"[" * 150 + b"]" * 150 + b",", b"0]}"),
    "nan": (b'{"a":[', b"NaN,", b"0]}"),
    "halves": (b'{"a":"', b"\\ud800", b'"}'),
}
FLOODS = {
    "requests": b'{"jsonrpc":"2.0","id":1,"method":"roots/list"}\n',
    "changes": b'{"jsonrpc":"2.0","method":"notifications/resources/list_changed"}\n',
    "large changes": b'{"jsonrpc":"2.0","method":"notifications/resources/list_changed","params":{"a":"%b"}}\n'
    % (b"x" * 2**19),
    "lines": b"\n",
    "junk": b'{"jsonrpc":NaN\n',
}
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("make", "flood", "checksum")]


def value_of(shape, size):
    if shape == "deep":
        return b'{"a":%b%b}' % (b"[" * (size // 2), b"]" * (size // 2))
    start, middle, end = SHAPES[shape]
    return start + middle * (size // len(middle)) + end


def result_for(message):
    if message["method"] == "initialize":
        capabilities = {"tools": {}, "resources": {"listChanged": True}}
        return {
            "protocolVersion": "2025-06-18",
            "capabilities": capabilities,
            "serverInfo": {"name": "b", "version": "1"},
        }
    if message["method"] != "tools/call":
        return {"tools": TOOLS} if message["method"] == "tools/list" else None

    arguments = message["params"]["arguments"]
    if message["params"]["name"] == "checksum":
        return {"content": [{"type": "text", "text": str(zlib.crc32(json.dumps(arguments).encode()))}]}
    if message["params"]["name"] == "make":
        return b'{"content":[],"structuredContent":%b}' % value_of(**arguments)
    line = FLOODS[arguments["of"]]
    while True:
        sys.stdout.buffer.write(line * (1 + 2**16 // len(line)))


def reply_to(line):
    message = json.loads(line)
    if "id" not in message or "method" not in message:
        return b""
    result = result_for(message)
    if result is None:
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "No"}}).encode()
    text = result if isinstance(result, bytes) else json.dumps(result).encode()
    return b'{"result":%b,"jsonrpc":"2.0","id":%b}' % (text, json.dumps(message["id"]).encode())


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        if reply := reply_to(line):
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.flush()
