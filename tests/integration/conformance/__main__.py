"""`python -m tests.integration.conformance [SCENARIO]...` installs the suite with npm, and runs its `auth/` scenarios.

It fails unless each scenario that applies passes with no warning, and ends for the user as it should.
"""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.harness import NEW_INTERPRETER, Daemon

# The suite needs Node 22.
PACKAGES = ["@modelcontextprotocol/conformance@0.2.0-alpha.12", "node@22"]
DRIVER = shlex.join([sys.executable, str(Path(__file__).with_name("driver.py"))])

# Extensions that boxd does not have. They are run too, so that this list cannot outlive its reasons.
NOT_SUPPORTED = {"auth/dpop", "auth/dpop-nonce", "auth/enterprise-managed-authorization", "auth/wif-jwt-bearer"}
# In these the client must refuse. The suite takes any failure for that, even a crash, so the outcome is checked here.
REFUSALS = {
    "auth/scope-retry-limit": "remote_failed",
    "auth/resource-mismatch": "login_failed",
    "auth/iss-supported-missing": "login_failed",
    "auth/iss-wrong-issuer": "login_failed",
    "auth/iss-unexpected": "login_failed",
    "auth/iss-normalized": "login_failed",
    "auth/metadata-issuer-mismatch": "login_failed",
}


def run_scenario(suite, scenario, daemon, results):
    """Prints a line about it, and tells whether it went as expected."""
    command = [*suite, "client", "--command", DRIVER, "--scenario", scenario, "--timeout", "120000", "-o", results]
    done = subprocess.run(command, env=daemon.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    outcome = next(results.rglob("stdout.txt")).read_text().strip()
    checks = re.search(r"Passed: .*", done.stdout)[0]
    has_passed = done.returncode == 0 and checks.endswith(" 0 failed, 0 warnings")
    if scenario in NOT_SUPPORTED:
        is_as_expected = not has_passed
        verdict = "not supported"
    else:
        is_as_expected = has_passed and outcome == REFUSALS.get(scenario, "worked")
        verdict = "passed"
    print(f"{scenario:<45} {verdict if is_as_expected else 'UNEXPECTED':<14} {checks} ({outcome})", flush=True)
    if not is_as_expected:
        print(done.stdout)
    return is_as_expected


def main(folder):
    subprocess.run(["npm", "install", "--silent", "--prefix", folder, *PACKAGES], check=True)
    suite = [folder / "node_modules/.bin/node", folder / "node_modules/.bin/conformance"]
    listed = subprocess.run([*suite, "list", "--client"], capture_output=True, text=True, check=True).stdout
    scenarios = sys.argv[1:] or re.findall(r"auth/\S+", listed)
    assert scenarios, listed

    # It starts no sandbox, so it needs no engine.
    daemon = Daemon(folder, env={"DOCKER_HOST": f"unix://{folder}/none.sock"}, program=NEW_INTERPRETER).start()
    try:
        went_well = [run_scenario(suite, each, daemon, folder / each) for each in scenarios]
    finally:
        daemon.stop()
    return all(went_well)


with tempfile.TemporaryDirectory() as name:
    sys.exit(0 if main(Path(name)) else 1)
