"""Which ports a spec may ask for."""

import pytest

from boxd.errors import InvalidSpecError, ProfileViolationError
from boxd.policy.narrowing import excess
from boxd.policy.summary import summary


def profile(**table):
    return {"profiles": {"default": table}}


def test_a_server_with_ports_has_no_neighbours(plan):
    planned = plan(ports=[8000, 3334, 8000])
    assert summary(planned)["ports"] == [3334, 8000]
    assert planned.session.private
    assert not plan().session.private


@pytest.mark.parametrize("ports", [[0], [1023], [65536], [True], ["80:3334"], 3334, list(range(2000, 2017))])
def test_what_is_no_short_list_of_unprivileged_ports_is_refused(plan, ports):
    with pytest.raises(InvalidSpecError, match=r"box\.ports"):
        plan(ports=ports)


@pytest.mark.parametrize("taken", [{"config": {"listen": "127.0.0.1:5410"}}, {"network": ["localhost:5410"]}])
def test_a_port_on_which_boxd_listens_is_refused(plan, taken):
    assert plan(ports=[5411], **taken).session.ports == (5411,)
    with pytest.raises(InvalidSpecError, match=r"box\.ports: .*5410"):
        plan(ports=[5410], **taken)


def test_the_port_at_which_boxds_own_logins_end_is_refused(plan):
    with pytest.raises(InvalidSpecError, match="`boxd login`"):
        plan(ports=[5417])


@pytest.mark.parametrize(
    "limits",
    [
        {"profile": "strict"},
        {"profile": "offline"},
        {"profile": "langbot"},
        # A copy of the shipped profile from before it locked the ports.
        {"config": {"profiles": {"offline": {"locked": ["network"]}}}, "profile": "offline"},
        {"config": profile(locked=["ports"])},
        {"config": profile(locked=["network"])},
        {"config": profile(ceilings={"network": ["example.com"]})},
        {"config": profile(ceilings={"ports": [8000]})},
        {"config": profile(ceilings={"ports": []}), "profile": "network"},
    ],
)
def test_a_lock_or_a_ceiling_refuses_a_port(plan, limits):
    assert plan(**limits).session.ports == ()
    with pytest.raises(ProfileViolationError, match=r"box\.ports"):
        plan(**limits, ports=[3334])


def test_a_ceiling_admits_its_ports_beside_a_locked_network(plan):
    config = profile(locked=["network"], ceilings={"ports": [3334]})
    assert plan(config=config, ports=[3334]).session.ports == (3334,)


@pytest.mark.parametrize("name", ["strict", "offline", "langbot"])
@pytest.mark.parametrize("locked", [[], ["ports"]])
def test_the_closed_profiles_do_not_inherit_a_default(plan, name, locked):
    config = profile(defaults={"ports": [3334]}, locked=locked)
    assert plan(config=config).session.ports == (3334,)
    assert plan(config=config, profile=name).session.ports == ()


def test_losing_a_port_is_getting_less(plan):
    assert excess(plan(ports=[3334, 8000]), plan(ports=[8000])) == "ports"
    assert excess(plan(ports=[8000]), plan(ports=[3334, 8000])) is None
