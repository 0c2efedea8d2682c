"""What profiles let a spec add to an image, and what a `docker run` line says of its image."""

import pytest

from boxd.errors import InvalidSpecError, ProfileViolationError


def profile(**table):
    return {"profiles": {"default": table}}


def test_a_ceiling_bounds_packages_and_the_browser(plan):
    config = profile(ceilings={"packages": ["pandoc"]}, defaults={"packages": ["jq"]})
    assert plan(config=config, packages=["pandoc", "jq"]).session.packages == ("jq", "pandoc")
    with pytest.raises(ProfileViolationError, match=r"does not allow nmap\. It allows these packages: jq, pandoc"):
        plan(config=config, packages=["pandoc", "nmap"])
    with pytest.raises(ProfileViolationError, match=r"box\.browser"):
        plan(config=config, browser=True)
    # A shipped profile is no way around it.
    with pytest.raises(ProfileViolationError):
        plan(config=config, profile="network", packages=["nmap"])
    assert plan(config=profile(ceilings={"packages": ["chromium"]}), browser=True).session.browser


@pytest.mark.parametrize("box", [{"packages": ["jq"]}, {"browser": True}])
@pytest.mark.parametrize(
    "limits", [{"profile": "strict"}, {"config": profile(locked=["image"])}, {"config": profile(locked=["packages"])}]
)
def test_a_strict_profile_or_a_lock_admits_nothing(plan, box, limits):
    assert plan(**box).may_add_packages
    assert not plan(**limits).may_add_packages
    with pytest.raises(ProfileViolationError):
        plan(**limits, **box)


def test_no_other_server_shares_the_session_of_a_browser(plan):
    assert plan(browser=True, network="on").session.only_for == "name"
    assert plan(packages=["jq"], network="on").session.only_for is None


def test_a_lock_on_packages_ignores_their_order(plan):
    config = profile(locked=["packages"], defaults={"packages": ["jq", "curl"]})
    assert plan(config=config, packages=["curl", "jq"]).session.packages == ("curl", "jq")


@pytest.mark.parametrize(
    ("options", "pull", "platform"),
    [
        ("", "missing", None),
        ("--pull always --platform linux/arm/v7", "always", "linux/arm/v7"),
        ("--pull=never --platform=x86_64", "never", "linux/amd64"),
    ],
)
def test_docker_run_says_when_and_what_to_pull(plan, options, pull, platform):
    planned = plan(f"docker run -i {options} image")
    assert (planned.pull, planned.platform) == (pull, platform)


@pytest.mark.parametrize("option", ["--pull sometimes", "--platform windows/amd64", "--platform linux/a;b"])
def test_a_bad_pull_or_platform_is_refused(plan, option):
    with pytest.raises(InvalidSpecError, match=option.split()[0]):
        plan(f"docker run -i {option} image")
