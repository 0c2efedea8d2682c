import asyncio

import pytest

from boxd.errors import InvalidConfigError
from boxd.langbot.shell_files import ShellFiles
from boxd.model.config import Config
from boxd.policy.paths import PathPolicy
from tests.support.fake_storage import FakeArtifacts


def test_copying_a_skill_does_not_read_the_install_settings(tmp_path):
    skill = tmp_path / "skill"
    skill.mkdir()
    (skill / "SKILL.md").write_text("Be brief.")
    source = PathPolicy([str(tmp_path)], []).check(str(skill), "field")
    config = Config(install={"ca_file": str(tmp_path / "missing.pem")})
    artifacts = FakeArtifacts()
    files = ShellFiles(artifacts, lambda: config)

    asyncio.run(files.add_skill("brief", source, path=str(skill), field="field"))

    (layer,) = files.skills_tree().layers
    assert artifacts.contents[layer.artifact] == {"brief": {"SKILL.md": b"Be brief."}}
    with pytest.raises(InvalidConfigError, match="ca_file"):
        asyncio.run(files.write_settings({}, with_proxies=False))
