"""A server that logs in by itself before it answers, and keeps the code that its callback gets in HOME.

Its arguments are the callback's port, and how it gives the address: `stderr`, `stdout`, `webbrowser` or `xdg-open`.
With `in-a-call` after those, it logs in only when its tool is called. The tool gives the code.
"""

import json
import os
import subprocess
import sys
import webbrowser
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

PORT, WAY = int(sys.argv[1]), sys.argv[2]
LOGIN = Path.home() / "login"


class Callback(BaseHTTPRequestHandler):
    def do_GET(self):
        LOGIN.write_text(parse_qs(urlsplit(self.path).query)["code"][0])
        self.send_response(200)
        self.end_headers()


def log_in():
    if LOGIN.exists():
        return
    query = {"response_type": "code", "client_id": os.environ["CLIENT_ID"], "redirect_uri": f"http://localhost:{PORT}/"}
    address = f"https://login.example.com/authorize?{urlencode(query)}"
    with HTTPServer(("127.0.0.1", PORT), Callback) as listener:
        if WAY == "webbrowser":
            # As Google's library does it, which raises if there is no browser.
            webbrowser.get().open(address)
        elif WAY == "xdg-open":
            # As Node's libraries do it.
            silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            subprocess.run(["xdg-open", address], start_new_session=True, **silent)
        else:
            print(f"Please visit {address}", file=getattr(sys, WAY), flush=True)
        while not LOGIN.exists():
            listener.handle_request()


def answer(method):
    if method == "initialize":
        info = {"name": "logging-in", "version": "1"}
        return {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/call":
        log_in()
        return {"content": [{"type": "text", "text": LOGIN.read_text()}]}
    return {"tools": [{"name": "code", "inputSchema": {"type": "object"}}]}


if "in-a-call" not in sys.argv:
    log_in()
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": answer(request["method"])}), flush=True)
