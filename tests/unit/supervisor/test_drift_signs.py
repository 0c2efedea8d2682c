import pytest

from boxd.backends import Exit, ExitReason, LimitsHit
from boxd.supervisor.drift_signs import looks_like_drift

FAILED = Exit(ExitReason.EXITED, 1)
BROKEN_IMPORT = "ImportError: cannot import name 'McpError' from 'mcp.shared.exceptions' (/boxd/env-1/exceptions.py)"


def python(line):
    return f'Traceback (most recent call last):\n  File "/boxd/env-1/venv/bin/tool", line 4, in <module>\n{line}'


def node(line):
    return f"{line}\n    at main (file:///boxd/env-1/npx/node_modules/tool/index.js:3:9)\nNode.js v22.1.0"


@pytest.mark.parametrize(
    "output",
    [
        python(BROKEN_IMPORT),
        python("AttributeError: 'Server' object has no attribute 'list_resources'"),
        python("ModuleNotFoundError: No module named 'mcp.server.fastmcp'"),
        python("TypeError: FastMCP.__init__() got an unexpected keyword argument 'description'"),
        python("pydantic.errors.PydanticUserError: A non-annotated attribute was detected: `a = 1`"),
        python("KeyError: 'x'\nDuring handling of the above exception, another exception occurred:\n" + BROKEN_IMPORT),
        python("    | AttributeError: module 'mcp.types' has no attribute 'Tool'\n    +-----------"),
        "Could not start: No module named 'pkg_resources'",
        node("SyntaxError: The requested module 'zod' does not provide an export named 'z'"),
        node("SyntaxError: Named export 'a' not found. The requested module 'b' is a CommonJS module"),
        node("Error [ERR_PACKAGE_PATH_NOT_EXPORTED]: Package subpath './v3' is not defined by \"exports\""),
        node("Error: Cannot find module 'ajv'"),
        node("Fatal error: TypeError: server.tool is not a function"),
        node("Error: Server does not support completions (required for completion/complete)"),
        node("Error: Schema method literal must be a string"),
        "Error: 'Server' object has no attribute 'list_tools'",
        "ERROR - Failed to start: cannot import name 'McpError' from 'mcp'",
        "Fatal: server.tool is not a function",
        python("TypeError: Client.__init__() got an unexpected keyword argument 'api_key'"),
        # A dependency may have moved on to a newer Python or Node than the package asks for.
        python("ImportError: cannot import name 'override' from 'typing' (/usr/lib/python3.11/typing.py)"),
        python("ModuleNotFoundError: No module named 'distutils'"),
        python("SyntaxError: invalid syntax"),
        node("SyntaxError: Unexpected token 'with'"),
        node("ReferenceError: File is not defined"),
        node("Error [ERR_UNKNOWN_BUILTIN_MODULE]: No such built-in module: node:sqlite"),
        node("Error: This needs Node 22 or later"),
    ],
)
def test_code_that_no_longer_fits_its_dependencies_is_drift(output):
    assert looks_like_drift(FAILED, output)


@pytest.mark.parametrize(
    "output",
    [
        "",
        "Error: no database",
        "usage: tool [-h] --db DB\ntool: error: the following arguments are required: --db",
        python("KeyError: 'API_KEY'"),
        python("IndexError: list index out of range"),
        python("ValueError: Please set TAVILY_URL"),
        python("RuntimeError: An api key is required"),
        python("AttributeError: 'NoneType' object has no attribute 'strip'"),
        python("pydantic_core._pydantic_core.ValidationError: 1 validation error for Settings\nhost\n  Field required"),
        node("Error: Missing access token"),
        node("Error: A database address is required"),
        node("TypeError: Cannot read properties of undefined (reading 'split')"),
        python("httpx.ConnectError: All connection attempts failed"),
        python("socket.gaierror: [Errno -3] Temporary failure in name resolution"),
        node("TypeError: fetch failed"),
        python("ImportError: Failed to initialize: Bad git executable."),
        python("ImportError: libGL.so.1: cannot open shared object file: No such file or directory"),
        python("FileNotFoundError: [Errno 2] No such file or directory: 'pandoc'"),
        node("Error: spawn git ENOENT"),
        python("OSError: [Errno 30] Read-only file system: '/data'"),
        python("TypeError: Could not resolve authentication method. Expected either api_key or auth_token to be set"),
        node("TypeError: The SERVICE_URL environment variable is missing"),
        node("TypeError: apiKey is required"),
        "Could not start: 'NoneType' object has no attribute 'strip'",
    ],
)
def test_a_missing_key_argument_network_or_program_is_not(output):
    assert not looks_like_drift(FAILED, output)


@pytest.mark.parametrize(
    "ending",
    [
        Exit(ExitReason.EXITED, 127),
        Exit(ExitReason.EXITED, 139),
        Exit(ExitReason.EXITED, 1, LimitsHit(pids=True)),
        Exit(ExitReason.OUT_OF_MEMORY, 137, LimitsHit(memory=True)),
        Exit(ExitReason.SESSION_LOST),
    ],
)
def test_neither_is_a_death_by_a_limit_or_a_signal(ending):
    assert not looks_like_drift(ending, python(BROKEN_IMPORT))
