"""The registries and the logins that pnpm, Yarn and a build get."""

import json

import pytest
import yaml

from boxd.errors import InvalidConfigError
from boxd.model.config import InstallConfig
from boxd.provision.install.node_managers import BERRY_SETTINGS_WITHOUT_PLUGINS, PackageManager
from boxd.provision.install.recipe import make_recipe
from boxd.provision.install.settings import install_settings
from boxd.provision.project_build_settings import access_of_build, yarn_settings_of_build
from tests.support.harness import write

PNPM = PackageManager("pnpm", "10")
YARN_1 = PackageManager("yarn", "1")
BERRY = PackageManager("yarn", "4")
URL = "https://corp.test/npm/"
LOGIN = "//corp.test/npm/:_authToken"


@pytest.fixture
def settings(tmp_path):
    def make(files, manager, **operators):
        host = {"HOME": str(write(tmp_path / "home", files)), "CORP": "t0ken"}
        return install_settings(InstallConfig(env=operators), host, manager=manager)

    return make


@pytest.fixture
def recipe(plan, tmp_path):
    def make(files, directory="."):
        package = {"packageManager": "yarn@4.9.2", "dependencies": {"a": "^1"}}
        project = write(tmp_path / "p", {f"{directory}/package.json": json.dumps(package), **files})
        return make_recipe(plan(f"node {project}/{directory}/index.js", host_path=str(project)))

    return make


@pytest.mark.parametrize(
    ("manager", "files"),
    [
        (PNPM, {".config/pnpm/rc": f"@acme:registry={URL}\n{LOGIN}=${{CORP}}"}),
        (
            PNPM,
            {
                ".config/pnpm/config.yaml": f"registries: {{'@acme': '{URL}'}}",
                ".config/pnpm/auth.ini": f"{LOGIN}=t0ken",
            },
        ),
        (
            PNPM,
            {".config/pnpm/config.yaml": f"registries: {{'{URL}': {{scopes: ['@acme']}}}}", ".npmrc": f"{LOGIN}=t0ken"},
        ),
        (PNPM, {".config/pnpm/config.yaml": f"_auth: {{'{URL}': {{'@acme': {{authToken: t0ken}}}}}}"}),
        (YARN_1, {".yarnrc": f'# yarn lockfile v1\r\n"@acme:registry" "{URL}"\r\n', ".npmrc": f"{LOGIN}=t0ken"}),
        (BERRY, {".yarnrc.yml": f"npmScopes: {{acme: {{npmRegistryServer: '{URL}', npmAuthToken: '${{CORP:-}}'}}}}"}),
        (
            BERRY,
            {
                ".yarnrc.yml": f"\ufeffnpmScopes: {{acme: {{npmRegistryServer: '${{UNSET-{URL}}}'}}}}\n"
                "npmRegistries: {//corp.test/npm: {npmAuthToken: t0ken}}"
            },
        ),
    ],
)
def test_a_registry_in_a_managers_own_settings_is_used_by_that_manager_alone(settings, manager, files):
    found = settings(files, manager)
    assert found.npm.registries["@acme:registry"] == URL
    assert found.npm.logins == {LOGIN: "t0ken"}
    assert "t0ken" in found.secrets
    assert "t0ken" not in found.for_npm(with_logins=False).files[".npmrc"]
    assert "@acme:registry" not in settings(files, None).npm.registries


@pytest.mark.parametrize(("manager", "expected"), [(YARN_1, "npm"), (PNPM, "npm"), (BERRY, "own")])
def test_the_file_wins_that_the_manager_itself_would_follow(settings, manager, expected):
    files = {
        ".npmrc": "registry=https://npm.test/",
        ".yarnrc": 'registry "https://own.test/"',
        ".yarnrc.yml": "npmRegistryServer: https://own.test/",
        ".config/pnpm/rc": "registry=https://own.test/",
    }
    assert settings(files, manager).npm.registries["registry"] == f"https://{expected}.test/"


def test_a_password_and_a_ban_on_scripts_are_taken_from_yarns_settings(settings):
    own = f"npmRegistryServer: {URL}\nnpmAuthIdent: me:${{CORP}}\nenableScripts: false"
    found = settings({".yarnrc.yml": own}, BERRY).npm
    assert found.logins == {"//corp.test/npm/:_auth": "bWU6dDBrZW4="}
    assert found.restrictions == {"ignore-scripts": "true"}


@pytest.mark.parametrize(
    "own",
    [
        f"npmRegistryServer: {URL}\nnpmAuthIdent: ${{COMPANY}}",
        f"npmScopes: {{acme: {{npmRegistryServer: '{URL}', npmAuthIdent: '${{COMPANY:-}}'}}}}",
        "npmAuthToken: ${COMPANY}",
    ],
)
def test_a_variable_from_which_yarn_takes_a_login_is_kept_from_scripts(settings, own):
    found = settings({".yarnrc.yml": own}, BERRY, COMPANY="me:passw0rd", OTHER="plain")
    for access in (found.for_npm(with_logins=False), found.for_python()):
        assert access.env["OTHER"] == "plain"
        assert "COMPANY" not in access.env


def test_settings_that_cannot_be_parsed_stop_the_install_and_are_not_quoted(settings):
    with pytest.raises(InvalidConfigError, match=r"\.yarnrc\.yml cannot be parsed") as error:
        settings({".yarnrc.yml": "npmAuthToken: [t0ken"}, BERRY)
    assert "t0ken" not in str(error.value)


def test_a_login_in_a_variable_of_pnpms_is_kept_from_scripts(settings):
    found = settings({}, PNPM, pnpm_config__auth="t0ken")
    assert found.has_npm_login
    assert "t0ken" in found.for_npm(with_logins=True).env.values()
    assert "t0ken" not in found.for_npm(with_logins=False).env.values()


def test_a_yarn_that_has_a_login_reads_no_setting_that_loads_the_projects_code(recipe):
    own = "plugins: [plugin.js]\nenableConstraintsChecks: true\ncompressionLevel: 0"
    files = recipe({"server/.yarnrc.yml": own, BERRY_SETTINGS_WITHOUT_PLUGINS: own}, "server").files
    assert yaml.safe_load(files[f"server/{BERRY_SETTINGS_WITHOUT_PLUGINS}"]) == {"compressionLevel": 0}
    assert yaml.safe_load(files[BERRY_SETTINGS_WITHOUT_PLUGINS]) == {}


def test_a_build_gets_the_projects_registries_and_plugins_without_their_logins(settings, recipe):
    scope = {"npmRegistryServer": "https://me:t0ken@corp.test/npm/", "npmAuthToken": "t0ken"}
    own = {"plugins": ["plugin.js"], "npmAuthIdent": "me:t0ken", "npmScopes": {"acme": scope}}
    npmrc = f"registry={URL}\n@acme:registry=https://me:t0ken@corp.test/acme/\n{LOGIN}=t0ken"
    made = recipe({".yarnrc.yml": json.dumps(own), ".npmrc": npmrc})

    access = access_of_build(made, settings({".npmrc": "registry=https://mirror.test/"}, BERRY))
    assert access.env["npm_config_registry"] == URL
    assert "@acme:registry=https://corp.test/acme/\n" in access.files[".npmrc"]
    assert json.loads(access.files[".yarnrc.yml"])["npmRegistryServer"] == "https://mirror.test/"
    assert "t0ken" not in str([access.env, access.files])
    assert yaml.safe_load(yarn_settings_of_build(made)[".yarnrc.yml"]) == {
        "plugins": ["plugin.js"],
        "npmScopes": {"acme": {"npmRegistryServer": URL}},
    }
