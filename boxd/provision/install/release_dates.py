"""Asks an index when a package was released, for an install that resolves its dependencies as of then.

The installer itself asks, in the install's sandbox. So the answer comes from the index that the package comes from,
with the same logins and through the same gate.
"""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from boxd.errors import InstallFailedError
from boxd.provision.install.context import InstallContext

# Packages that belong together are published one after another, and so are the files of one release.
_MARGIN = timedelta(days=1)
# The options that decide where an installer looks for a package.
_UV_INDEX_OPTIONS = ("--find-links", "--no-index", "--index-strategy", "--allow-insecure-host", "--keyring-provider")
_NPM_INDEX_OPTIONS = ("--registry", "--@")

# This is given a requirement and a command that locks it. It prints when the first of its files was uploaded.
_ASK_UV = """
import re, subprocess, sys
lock = subprocess.run(sys.argv[2:], input=sys.argv[1], stdout=subprocess.PIPE, universal_newlines=True)
print(min(re.findall(r"upload-time = ([\\w:.+-]+)", lock.stdout), default="unknown"))
sys.exit(lock.returncode)
"""
# This is given a version and the arguments of `npm view`. It prints when that version was published.
_ASK_NPM = """
const [version, ...args] = process.argv.slice(1);
const view = require("child_process").spawnSync("npm", args, {stdio: ["ignore", "pipe", "inherit"], maxBuffer: 1e8});
if (view.status !== 0) process.exit(1);
const [times] = [JSON.parse(view.stdout.toString().trim() || "{}")].flat();
console.log(times?.[version] ?? "unknown");
"""


async def uv_release_cutoff(context: InstallContext, uv: str, venv: str, options: Sequence[str]) -> list[str]:
    """Return the option that holds uv to the plan's `as_of_release`, if it has one. `options` are uv's others."""
    release = context.plan.as_of_release
    if release is None:
        return []

    python = f"{venv}/bin/python"
    index_options = [option for option in options if option.startswith(_UV_INDEX_OPTIONS)]
    lock = (uv, "pip", "compile", "--no-deps", "--format=pylock.toml", f"--python={python}", *index_options, "-")
    answer = await context.run(python, "-I", "-c", _ASK_UV, release, *lock, quiet=True)
    return [f"--exclude-newer={_record_cutoff(context, answer)}"]


async def npm_release_cutoff(context: InstallContext, directory: str, options: Sequence[str]) -> list[str]:
    """Return the option that holds npm to the plan's `as_of_release`, if it has one. `options` are npm's others."""
    release = context.plan.as_of_release
    if release is None:
        return []

    _, _, version = release.rpartition("@")
    index_options = [option for option in options if option.startswith(_NPM_INDEX_OPTIONS)]
    view = ("view", "--json", *index_options, "--", release, "time")
    answer = await context.run("node", "-e", _ASK_NPM, version, *view, cwd=directory, quiet=True)
    return [f"--before={_record_cutoff(context, answer)}"]


def _record_cutoff(context: InstallContext, answer: str) -> str:
    """Note the day of the release in the layout, and return the time after which nothing is to be installed."""
    try:
        released_at = datetime.fromisoformat(answer.strip()).astimezone(UTC)
        cutoff = released_at + _MARGIN
    except (ValueError, OverflowError):
        raise InstallFailedError(f"The index does not say when {context.plan.as_of_release} was released.") from None

    context.layout.held_back_to = released_at.date().isoformat()
    context.report(f"Resolving the dependencies as of {context.layout.held_back_to}")
    return cutoff.strftime("%Y-%m-%dT%H:%M:%SZ")
