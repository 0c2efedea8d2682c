"""How the CLI gets a proposal where the daemon cannot see the user's files."""

from dataclasses import asdict, replace

from boxd.cli.editor_files import grants
from boxd.editors.sandbox_rules import SandboxRules
from boxd.model.home import Home
from tests.unit.conftest import DOCKER


def test_for_the_systems_service_the_command_looks_at_the_users_files_itself(monkeypatch, tmp_path):
    replies = {"/v1/daemon": {"backend": {"abilities": asdict(DOCKER)}}}
    home = replace(Home.system(), config=tmp_path / "boxd.toml")
    monkeypatch.setattr(Home, "system", lambda: home)
    monkeypatch.setattr(grants, "is_system_service", lambda: True)
    monkeypatch.setattr(grants, "ask", lambda method, path: replies[path])

    found = grants.find_grants("docs", {"command": "x", "args": [str(tmp_path)], "box": {}}, SandboxRules())
    assert found.shell_command("docs") == f"boxd allow {tmp_path} && boxd edit docs --mount {tmp_path}"
