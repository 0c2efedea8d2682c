"""The client that MCP's conformance suite runs: `python driver.py SERVER_URL`, with a daemon at BOXD_HOME.

It does only what a user would. It saves the server, and uses its tools. Whenever boxd says `login_required` it runs
`boxd login`, and follows the address as a browser does. It prints how that ended: "worked", or the error's code.
"""

import asyncio
import json
import os
import subprocess
import sys
import urllib.request

from boxd.client import Box, BoxError

# boxd never starts a login by itself. This is how often the person is willing to.
MAX_LOGINS = 6
# The suite's authorization server expects this address, and does not fetch it.
CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"


def oauth_options(scenario, given):
    """What the scenario's operator would tell a user to set."""
    options = {"client_id": given.get("client_id"), "client_secret": given.get("client_secret")}
    options["private_key"] = given.get("private_key_pem")
    if scenario.startswith("client-credentials"):
        options["grant"] = "client_credentials"
    if scenario == "basic-cimd":
        options["client_metadata_url"] = CLIENT_METADATA_URL
    return {key: value for key, value in options.items() if value}


def log_in(name):
    """Tells whether it worked."""
    command = [sys.executable, "-m", "boxd", "login", name, "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as login:
        address = login.stdout.readline().strip()
        if address:
            browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            try:
                browser.open(address).close()
            except OSError as error:
                print(f"The browser got: {error}", file=sys.stderr)
    return login.returncode == 0


async def use_tools(box, name):
    await box.discover(name)
    tools = await box.tools(servers=[name])
    assert tools, "the server has no tools"
    for tool in tools:
        result = await box.call(tool["name"], servers=[name])
        assert not result.get("isError"), result


async def main(url):
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"].removeprefix("auth/")
    oauth = oauth_options(scenario, json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")))
    box = Box()
    name = f"s{os.getpid()}"
    await box.put(name, {"url": url} | ({"oauth": oauth} if oauth else {}))
    try:
        # This server publishes nothing that shows it has OAuth, so its user has to know.
        if scenario == "2025-03-26-oauth-endpoint-fallback" and not log_in(name):
            return "login_failed"
        for _ in range(MAX_LOGINS):
            try:
                await use_tools(box, name)
                return "worked"
            except BoxError as error:
                print(error, file=sys.stderr)
                if error.code != "login_required":
                    return error.code
            if not log_in(name):
                return "login_failed"
        return "gave up"
    finally:
        await box.remove(name)


if __name__ == "__main__":
    outcome = asyncio.run(main(sys.argv[1]))
    print(outcome)
    sys.exit(outcome != "worked")
