from importlib.metadata import version

import pytest

from tests.support import browser as browsers
from tests.support.harness import PROBE, write


@pytest.fixture(scope="module")
def browser(engine_and_images):
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, daemon):
    """Signed in to a daemon that has no servers and no agents."""
    with browsers.console(browser, browsers.link(daemon)) as page:
        yield page
    for kind in ("agents", "servers"):
        for each in daemon.request("GET", f"/v1/{kind}")[kind]:
            daemon.request("DELETE", f"/v1/{kind}/{each['name']}")


def studio(daemon, **box):
    files = {"studio.py": PROBE.with_name("studio.py").read_bytes(), "requirements.txt": f"mcp=={version('mcp')}"}
    box = {"startup_timeout_sec": 280, **box}
    box["host_path"] = str(write(daemon.root / "studio", files))
    return {"command": "python3", "args": ["studio.py"], "box": box}
