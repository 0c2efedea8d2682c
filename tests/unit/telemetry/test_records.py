"""The bounds on logs."""

import os

import pytest

from boxd.model.config import MEGABYTE, Config
from boxd.model.raw import secret_from_file
from boxd.telemetry.audit import Audit
from boxd.telemetry.logs import Logs, file_name


def size(directory):
    return sum(file.stat().st_size for file in directory.iterdir())


def test_a_flood_of_refusals_keeps_within_the_bound_and_pushes_out_no_change(tmp_path):
    config = Config(limits={"max_audit_mb": 1})
    audit = Audit(tmp_path, lambda: config)
    audit.record("change", "token_created")
    for number in range(2000):
        audit.record("refusal", "unauthorized", message="x" * 1000, number=number)
    entries = audit.tail(9999, None)
    assert (entries[0]["event"], entries[-1]["number"]) == ("token_created", 1999)
    assert size(tmp_path) < MEGABYTE / 2.9


def test_all_logs_together_are_bounded_and_the_oldest_goes_first(tmp_path):
    config = Config(limits={"max_logs_mb": 1})
    logs = Logs(tmp_path, lambda: config)
    for number in range(30):
        logs.write(f"s{number}", "stderr", ["x" * 1000] * 100)
        os.utime(tmp_path / f"{file_name(f's{number}')}.log", (number, number))
    assert size(tmp_path) <= MEGABYTE
    assert [logs.exists(f"s{number}") for number in (0, 20, 21, 29)] == [False, False, True, True]


@pytest.mark.parametrize("saved", [b"a\nb ", b"a\nb \n", b"a\nb \r\n", b"\xef\xbb\xbfa\nb \r\n"])
def test_a_secrets_file_means_the_same_however_it_was_saved(saved):
    assert secret_from_file(saved, 4) == "a\nb "
