"""Fixes as data, and their words for the daemon's clients and for a terminal."""

import json
import shlex
import subprocess
from dataclasses import replace

import pytest

from boxd import diagnostics, errors
from boxd.cli import fixes as wording
from boxd.cli.options import flags
from boxd.cli.output import Progress
from boxd.client._errors import error_from_json as client_error
from boxd.diagnostics import (
    FIX_CLASSES,
    AddArguments,
    AddHost,
    AddMount,
    AddPort,
    AllowRoot,
    BoxKey,
    CorrectFields,
    EnableServer,
    Fix,
    GiveKey,
    GiveNetwork,
    GiveServer,
    InstallOnHost,
    LogIn,
    LowerLimit,
    NameClient,
    NameWorkspace,
    Notice,
    NoticeCode,
    OpenAddress,
    ProgressEvent,
    RaiseLimit,
    SetOption,
    SetSecret,
    SetVariable,
    SpecChange,
    Step,
    TrustTools,
    UnsetOption,
    UpdateServer,
    UseBubblewrap,
    fixes_from_json,
)
from boxd.model.server import BoxOptions
from boxd.telemetry.progress import ProgressReporter

# Each fix, and what a terminal shows for it.
WORDED = [
    (AddHost("*.b.test", server="notes"), "Run `boxd edit notes --network '*.b.test'`."),
    (
        AddHost("b.test", BoxKey.INSTALL_NETWORK, inherited=("indexes",), server="notes"),
        "Run `boxd edit notes --install-network indexes --install-network b.test`.",
    ),
    (AddHost("b.test"), "Add `--network b.test` before the `--` of its `boxd run`."),
    (GiveNetwork(("a.test", "*"), server="notes"), "Run `boxd edit notes --network a.test --network '*'`."),
    (SetVariable("API_KEY", server="notes"), "Run `boxd edit notes --env API_KEY=VALUE`."),
    (AddArguments(("stdio",), ("uvx", "a b"), server="notes"), "Run `boxd edit notes -- uvx 'a b' stdio`."),
    (AddArguments(("stdio",)), "Add `stdio` to the end of the command that follows the `--`."),
    (GiveNetwork(("a.test",)), "Add --network a.test."),
    (
        AddMount("/my data/db", writable=True, must_be_created=True, new_root="/my data", server="notes"),
        "Run `mkdir -p '/my data/db' && boxd allow '/my data' && boxd edit notes --mount '/my data/db':rw`.",
    ),
    (
        AddMount(None, writable=True, variable="STORE=DIR/db", server="notes"),
        "Run `boxd edit notes --mount DIR:rw --env STORE=DIR/db`, with a directory of your choice for DIR.",
    ),
    (
        AddMount("$STORE", server="notes"),
        'Run `boxd edit notes --mount "${STORE:?}"`, with STORE set as it is for the server.',
    ),
    (AddMount("/data", new_root="/data"), "Run `boxd allow /data`, and add --mount /data."),
    (RaiseLimit(BoxKey.MEMORY_MB, 512, 8192, server="notes"), "Run `boxd edit notes --memory-mb 1024`."),
    (RaiseLimit(BoxKey.PIDS_LIMIT, 3000, 4096, server="notes"), "Run `boxd edit notes --pids-limit 4096`."),
    (
        RaiseLimit(BoxKey.MEMORY_MB, 512, 512, server="notes"),
        "Let its profile allow more, in boxd.toml, and then run `boxd edit notes --memory-mb 1024`.",
    ),
    (
        RaiseLimit(BoxKey.STARTUP_TIMEOUT_SEC, 1.5, purpose="If it is only slow"),
        "If it is only slow, pass `--startup-timeout 3` to boxd, before any `--`.",
    ),
    (SetOption(BoxKey.HOST_PATH, "/it's", server="notes"), """Run `boxd edit notes --host-path '/it'"'"'s'`."""),
    (SetOption(BoxKey.HOST_PATH_MODE, "rw", server="notes"), "Run `boxd edit notes --rw`."),
    (SetOption(BoxKey.IMAGE), "Pass `--image IMAGE` to boxd, before any `--`."),
    (UnsetOption(BoxKey.SESSION, server="notes"), "Run `boxd edit notes --unset session`."),
    (UnsetOption(BoxKey.MOUNTS), "Leave out the option for mounts, such as `--mount`."),
    (
        LowerLimit(BoxKey.CPUS, 4.0, "default", server="notes"),
        "Run `boxd edit notes --cpus 4`, or raise cpus under [profiles.default.ceilings] in boxd.toml.",
    ),
    (SetOption(BoxKey.HOST_PATH_MODE, "ro", server="notes"), "Run `boxd edit notes --ro`."),
    (CorrectFields(("box.cpus",)), "Correct that field."),
    (AllowRoot("/my data"), "Run `boxd allow '/my data'`."),
    (GiveServer("chat", "b", ("a",)), "An admin can run `boxd agent set chat --server a --server b`."),
    (GiveKey(), "Give it its key in `headers`, as with --header 'Authorization: Bearer ${secret:NAME}'."),
    (LogIn("docs"), "Run `boxd login docs`."),
    (LogIn("docs", "ann"), "Run `boxd login docs --agent ann`."),
    (AddPort(3334, server="notes"), "Run `boxd edit notes --port 3334`."),
    (
        OpenAddress("https://a.test/?b", "a.test"),
        "If you trust a.test with that, open https://a.test/?b in your browser.",
    ),
    (SetSecret("key"), "Run `boxd secret set key`."),
    (UpdateServer("notes"), "Run `boxd update notes --dependencies`."),
    (UpdateServer(None), "Run it once with `boxd run --name NAME`, then run `boxd update NAME`."),
    (EnableServer("notes"), "Run `boxd enable notes`."),
    (TrustTools("notes"), "Ask the operator to run `boxd trust notes`, which shows the difference."),
    (InstallOnHost("npm"), "Install it with the system's package manager (on Debian, `sudo apt-get install npm`)."),
    (
        UseBubblewrap(),
        'Set backend = "bubblewrap" in boxd.toml and run `boxd shutdown`; '
        "for a service, `boxd service install` instead.",
    ),
    (NameClient(("cline", "gemini")), "Pass --client cline or --client gemini."),
    (NameWorkspace(), "Pass --workspace DIR, or write the whole path."),
]
FIXES = [fix for fix, _ in WORDED]


def through_json(value):
    return json.loads(json.dumps(value.as_json()))


def test_every_class_of_fix_has_its_own_kind_and_an_example_here():
    classes = {each for each in vars(diagnostics).values() if isinstance(each, type) and issubclass(each, Fix)}
    assert classes - {Fix, SpecChange} == set(FIX_CLASSES.values()) == set(map(type, FIXES))


@pytest.mark.parametrize(("fix", "words"), WORDED)
def test_a_fix_survives_json_and_is_worded_for_a_terminal(fix, words):
    assert fixes_from_json([through_json(fix)]) == (fix,)
    assert wording.sentence(fix) == words


@pytest.mark.parametrize("fix", [fix for fix in FIXES if isinstance(fix, SpecChange)])
def test_a_change_of_a_spec_is_a_command_or_an_option_and_never_a_bare_key(fix):
    saved = wording.sentence(replace(fix, server="notes"))
    unsaved = wording.sentence(replace(fix, server=None))
    assert "boxd edit notes --" in saved
    assert "--" in unsaved
    assert "box." not in saved + unsaved


def test_every_key_of_a_spec_has_an_option_that_exists():
    assert set(wording.OPTIONS) == set(BoxKey) == set(BoxOptions.model_fields)
    takes_a_value = {
        name: flag.placeholder is not None for _, _, flag in flags() for both in flag.names for name in both.split("/")
    }
    for option in wording.OPTIONS.values():
        assert takes_a_value[option.name] == (option.placeholder is not None)
    commands = [words.split("`")[1] for fix, words in WORDED if isinstance(fix, SpecChange) and fix.server]
    named = {word for command in commands for word in shlex.split(command) if word.startswith("--")} - {"--"}
    assert named - takes_a_value.keys() == {"--unset"}  # Only `boxd edit` has that one.


def test_a_path_that_is_hidden_in_a_variable_is_never_taken_as_empty():
    script = f"echo {AddMount('$STORE', writable=True).options()}"

    def run(**env):
        return subprocess.run(["/bin/sh", "-c", script], env=env, capture_output=True, text=True, check=False).stdout

    assert run(STORE="/my data") == "--mount /my data:rw\n"
    assert run() == ""


def test_whoever_gave_a_variable_sees_the_path_that_it_holds():
    notice = Notice(NoticeCode.PATH_NOT_MOUNTED, "It is unseen.", (AddMount("$STORE", new_root="$STORE"),))
    text = wording.text_of(through_json(notice), {"STORE": "/my data"})
    assert text == "It is unseen. Run `boxd allow '/my data'`, and add --mount '/my data'."


@pytest.mark.parametrize(
    "fixes",
    [
        "text",
        [None],
        [{"kind": "from_the_future"}],
        [{"kind": "allow_root"}],
        [{"kind": "allow_root", "path": 1}],
        [{"kind": "give_network", "entries": "a.test"}],
        [{"kind": "raise_limit", "key": "; reboot", "current": 1}],
    ],
)
def test_with_fixes_that_cannot_be_read_the_whole_hint_is_kept(fixes):
    data = errors.OutOfMemoryError("Killed.", "The whole hint.").as_json() | {"advice": "A part.", "fixes": fixes}
    assert errors.from_json(data).hint == wording.hint_of(data) == "The whole hint."


def test_an_error_keeps_its_fixes_on_the_way_to_a_client():
    fix = RaiseLimit(BoxKey.MEMORY_MB, 64, server="notes")
    data = through_json(errors.OutOfMemoryError("Killed.", "Look.", fixes=[fix]))
    assert data["hint"] == "Look. Raise box.memory_mb."
    assert errors.from_json(data).as_json() == data
    assert client_error(data).fixes == [fix.as_json()]
    assert wording.hint_of(vars(client_error(data))) == "Look. Run `boxd edit notes --memory-mb 128`."
    assert wording.hint_without_spec_changes(data) == "Look."


def test_secrets_are_masked_in_fixes_before_they_are_quoted():
    events = []
    progress = ProgressReporter("notes", None, events.append, is_saved=True)
    progress.set_keys([], ["it's-secret", "host_path"])
    fixes = (AddMount("/data/it's-secret"), GiveNetwork(("it's-secret.test",)), SetOption(BoxKey.HOST_PATH))
    progress.warn(Notice(NoticeCode.WRITE_REFUSED, "Refused.", fixes))
    failure = progress.report_failure(errors.ProcessExitedError("It ended.", fixes=fixes))
    masked = (
        AddMount("/data/***", server="notes"),
        GiveNetwork(("***.test",), server="notes"),
        SetOption(BoxKey.HOST_PATH, server="notes"),
    )
    assert events[0].notice.fixes == failure.fixes == masked


@pytest.mark.parametrize("reads_logs", [True, False])
def test_only_a_caller_who_reads_logs_learns_of_a_refused_host_or_a_ceiling(reads_logs):
    progress = ProgressReporter("notes", None, lambda event: None, is_saved=True, reads_logs=reads_logs)
    progress.set_ceilings({"memory_mb": 7777})
    progress.report_refusal(
        Notice(NoticeCode.HOST_REFUSED, "Refused inner.test.", (AddHost("inner.test"),)), is_logged=False
    )
    failure = progress.report_failure(errors.OutOfMemoryError("Killed.", fixes=[RaiseLimit(BoxKey.MEMORY_MB, 64)]))
    sent = json.dumps(failure.as_json())
    assert "Raise box.memory_mb." in failure.hint
    assert ("inner.test" in sent) == ("7777" in sent) == reads_logs


def test_a_quiet_start_speaks_up_at_the_step_of_an_install_whatever_its_words(capsys):
    progress = Progress(always=False)
    progress(ProgressEvent("stage", Step.STAGING, "Installing nothing").as_json())
    assert capsys.readouterr().err == ""
    progress(ProgressEvent("install", Step.INSTALLING, "Any words").as_json())
    assert "Any words" in capsys.readouterr().err
