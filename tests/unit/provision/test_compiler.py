"""Reading what a build lacked, and which hosts an install of packages reaches."""

import pytest

from boxd.errors import InstallFailedError
from boxd.model.config import Config
from boxd.policy.hosts import rule_for
from boxd.provision.compiler import BuildNeeds
from boxd.provision.packages import source_rules


def needs_of(line):
    needs = BuildNeeds()
    needs.read_line(line)
    return needs


@pytest.mark.parametrize(
    "line",
    [
        "error: [Errno 2] No such file or directory: 'x86_64-linux-gnu-gcc'",
        "error: command 'g++' failed: No such file or directory",
        "error: command '/usr/bin/cc' failed: No such file or directory",
        "src/a.c:1:10: fatal error: Python.h: No such file or directory",
        "npm ERR! gyp ERR! stack Error: not found: make",
        "make: g++: No such file or directory",
        "sh: 1: cc: not found",
        "error: linker `cc` not found",
        "meson.build:1:0: ERROR: Unknown compiler(s): [['cc'], ['gcc']]",
        "No CMAKE_CXX_COMPILER could be found.",
    ],
)
def test_a_missing_compiler_is_recognised(line):
    assert needs_of(line).lacks_compiler


@pytest.mark.parametrize(
    "line",
    [
        "error: command '/usr/bin/gcc' failed with exit code 1",
        "npm error 404 Not Found - GET /make-fetch-happen - not found",
        "cc1plus: fatal error: main.cc: No such file or directory",
        "Because gccxml was not found in the package registry",
    ],
)
def test_other_failures_get_no_compiler(line):
    assert not needs_of(line).lacks_compiler


@pytest.mark.parametrize(
    ("line", "package"),
    [
        ("Error: pg_config executable not found.", "libpq-dev"),
        ("a.c:3:10: fatal error: sql.h: No such file or directory", "unixodbc-dev"),
        ("Package cairo was not found in the pkg-config search path.", "libcairo2-dev"),
        ("a.c:3:10: fatal error: rare/thing.h: No such file or directory", None),
    ],
)
def test_a_missing_library_gets_its_package(line, package):
    error = InstallFailedError("It failed.", "Correct the manifest.")
    needs_of(line).explain(error)
    assert [(fix.key, fix.value) for fix in error.fixes] == [("packages", package)]
    assert "manifest" not in error.hint


def test_only_the_operators_image_may_have_a_private_source(plan):
    def reaches_any_address(host, **box):
        sources = ["http://mirror.corp.test", "http://mirror.debian.org", "http://[bad"]
        rule = rule_for(source_rules(sources, plan(**box), Config()), host, 80)
        return rule is not None and not rule.public_only

    assert reaches_any_address("mirror.corp.test")
    assert not reaches_any_address("mirror.corp.test", image="stranger/image")
    assert reaches_any_address("mirror.debian.org", image="stranger/image")
    assert not reaches_any_address("mirror.debian.org", install_network=["elsewhere.test"])
