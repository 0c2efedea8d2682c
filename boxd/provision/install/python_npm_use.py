"""Keeps a Python package from running `npm install` in its own folder when a server first uses it.

Some packages carry a package.json, and install its dependencies as soon as they find that the machine has Node. In a
read-only environment that must fail, while without Node they would have done the job in Python. They look for Node by
asking for its version. So an environment with such a package gets a `node` that denies being there when it is asked
that, and only then. A server that runs `npx` or a script gets the real one.
"""

import json

from boxd.provision.install.context import InstallContext
from boxd.provision.install.manifests import as_strings
from boxd.provision.install.python import PythonRecipe

_GUARD_FOLDER = f"{PythonRecipe.FOLDER}/node-guard"

# The file `folders` beside this script lists the folders that lack their node_modules. A setup may still add those,
# and while it runs they are writable.
_GUARD = """#!/bin/sh
case "$*" in -v | --version)
    while read -r folder; do
        [ -d "$folder/node_modules" ] || [ -w "$folder" ] && continue
        echo "node: not offered, since $folder lacks its node_modules. Install them with --setup." >&2
        exit 127
    done <"${0%/*}/folders"
esac
IFS=:
for directory in $PATH; do
    [ -x "$directory/node" ] && [ ! "$directory/node" -ef "$0" ] && exec "$directory/node" "$@"
done
echo "node: not found" >&2
exit 127
"""

# This runs in the new environment, with the guard's directory and text as its arguments. It finds each package.json
# whose dependencies are not installed, in a package whose code mentions `npm install` and asks for Node's version. If
# there are any, it writes the guard. It prints their folders.
_GUARD_IF_NEEDED = """
import json, pathlib, re, sys, sysconfig

def lacks_dependencies(manifest):
    try:
        return json.loads(manifest.read_bytes())["dependencies"] and not (manifest.parent / "node_modules").exists()
    except (OSError, ValueError, LookupError, TypeError):
        return False

def mentions(package, pattern):
    sources = (path for path in package.rglob("*.py") if path.is_file())
    return any(re.search(pattern, path.read_bytes()) for path in sources)

def runs_npm(package):
    installs = rb'''["']npm["', ]+(install|ci)\\b'''
    asks_for_node = rb'''(?i)node\\w{0,20}["',\\s]+(-v|--version)\\b'''
    return mentions(package, installs) and mentions(package, asks_for_node)

folders = []
for package in pathlib.Path(sysconfig.get_path("purelib")).glob("*/"):
    manifests = [path for parents in ("", "*/", "*/*/") for path in package.glob(parents + "package.json")]
    lacking = [str(path.parent) for path in manifests if "node_modules" not in path.parts and lacks_dependencies(path)]
    if lacking and runs_npm(package):
        folders += lacking

if folders:
    guard = pathlib.Path(sys.argv[1])
    guard.mkdir()
    (guard / "folders").write_text("".join(folder + "\\n" for folder in folders))
    (guard / "node").write_text(sys.argv[2])
    (guard / "node").chmod(0o755)
print(json.dumps(folders[:5]))
"""


async def guard_against_npm_install(context: InstallContext, python: str) -> None:
    """Give the environment the guard, if one of its packages needs it. `python` is the environment's interpreter."""
    guard = f"{context.environment}/{_GUARD_FOLDER}"
    output = await context.run(python, "-I", "-c", _GUARD_IF_NEEDED, guard, _GUARD, quiet=True)
    folders = as_strings(json.loads(output))
    if folders:
        context.layout.environment_bins.append(_GUARD_FOLDER)
    # A setup may be about to install them.
    if context.plan.setup:
        return
    for folder in folders:
        in_environment = folder.replace(context.environment, "$BOXD_ENVIRONMENT", 1)
        context.report(
            "A package would run `npm install` beside its code, so it is told that there is no Node. "
            f"To let it use Node, add --setup 'cd {in_environment} && npm install'."
        )
