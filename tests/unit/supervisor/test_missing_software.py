"""The fixes for a server that lacks a browser, a program or a library."""

import json

import pytest

from boxd.supervisor.missing_software import explain_missing_software, fixes_for_a_missing_command


@pytest.mark.parametrize("in_a_reply", [False, True])
@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("Chromium distribution 'chrome' is not found at /opt/google/chrome/chrome", "browser", "true"),
        ("Executable doesn't exist at /h/.cache/ms-playwright/chromium-1200/chrome", "browser", "true"),
        ("Could not find Google Chrome executable for channel 'stable'", "browser", "true"),
        ("OSError: No pandoc was found: either install pandoc", "packages", "pandoc"),
        ("tesseract is not installed or it's not in your PATH", "packages", "tesseract-ocr"),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'ffprobe'", "packages", "ffmpeg"),
        ("Error: spawn rg ENOENT", "packages", "ripgrep"),
        ("/bin/sh: 1: rare-tool: not found", "packages", None),
        ("ImportError: libGL.so.1: cannot open shared object file", "packages", "libgl1"),
        ("ImportError: libpq.so.5: cannot open shared object file", "packages", "libpq5"),
        ("libX11.so.6: cannot open shared object file", "packages", "libx11-6"),
    ],
)
def test_what_is_missing_gets_its_option(plan, text, key, value, in_a_reply):
    notice = explain_missing_software(json.dumps({"text": text}) if in_a_reply else text, plan())
    assert [(fix.key, fix.value) for fix in notice.fixes] == [(key, value)]


@pytest.mark.parametrize(
    "text",
    ["No such file or directory: 'notes'", "The repository /srv/app.git was not found", "User not found"],
)
def test_other_errors_get_none(plan, text):
    assert explain_missing_software(text, plan()) is None


def test_what_it_has_is_not_proposed(plan):
    assert explain_missing_software("No pandoc was found", plan(packages=["pandoc"])) is None
    assert explain_missing_software("Could not find Chrome", plan(browser=True)) is None


def test_a_command_that_cannot_run_lacks_itself_or_a_library(plan):
    def proposed(program, output):
        return [fix.value for fix in fixes_for_a_missing_command(program, output, plan())]

    assert proposed("java", "boxd: 9: exec: java: not found") == ["default-jre-headless"]
    assert proposed("java", "libfoo.so.2: cannot open shared object file") == ["libfoo2"]
    assert proposed("srever", "boxd: 9: exec: srever: not found") == []
