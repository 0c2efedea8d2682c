"""What a dry run can ask the sandbox's npm, in the place of an install. No code of a package runs."""

from collections.abc import Sequence
from typing import Literal

from boxd.provision.install.context import InstallContext

NpmQuestion = Literal["file_hash", "default_registry"]

# This runs where `npm pack` has put one file, which has the very bytes that the registry gave.
_PRINT_HASH = """
const fs = require("fs");
const [file] = fs.readdirSync(".").filter(name => name.endsWith(".tgz"));
console.log("sha256:" + require("crypto").createHash("sha256").update(fs.readFileSync(file)).digest("hex"));
"""
# npm gets no variable and no file of settings here, so it can only give its own default.
_PRINT_DEFAULT_REGISTRY = """
const args = ["config", "get", "registry", "--userconfig=/nonexistent/user", "--globalconfig=/nonexistent/global"];
const options = {cwd: "/", env: {PATH: process.env.PATH, HOME: process.env.HOME}, encoding: "utf8"};
console.log("default:" + require("child_process").execFileSync("npm", args, options).trim());
"""


async def ask_npm(
    question: NpmQuestion, context: InstallContext, package: str, options: Sequence[str], directory: str
) -> None:
    """Report the answer as a line like `sha256:HASH` or `default:URL`. `options` are those of the install."""
    if question == "default_registry":
        await context.run("node", "-e", _PRINT_DEFAULT_REGISTRY)
        return
    await context.run("npm", "pack", *options, "--ignore-scripts", "--", package, cwd=directory, quiet=True)
    await context.run("node", "-e", _PRINT_HASH, cwd=directory)
