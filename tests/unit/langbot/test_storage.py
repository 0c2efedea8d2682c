from boxd.langbot.storage import measure_workspace
from boxd.policy.paths import PathPolicy


def test_a_workspace_is_measured_whole_and_in_its_details(tmp_path):
    (tmp_path / "inbox/deeper").mkdir(parents=True)
    (tmp_path / "outbox").mkdir()
    (tmp_path / "inbox/deeper/letter").write_text("12345")
    (tmp_path / "note").write_text("12")
    (tmp_path / "link").symlink_to("note")

    entries = measure_workspace(PathPolicy([str(tmp_path)], []), str(tmp_path))

    assert [(each["key"], each["exists"], each["size_bytes"], each["file_count"]) for each in entries] == [
        ("workspace", True, 7, 3),
        ("mcp", False, 0, 0),
        ("inbox", True, 5, 1),
        ("outbox", True, 0, 0),
    ]
