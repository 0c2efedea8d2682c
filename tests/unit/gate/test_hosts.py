"""Host lists and the address rules. No connection is made here."""

import contextlib
from ipaddress import IPv6Address, ip_address

import dns.message
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.backends.local.dns_answers import answer_query
from boxd.errors import InvalidSpecError, ProfileViolationError
from boxd.gate import Gate, Refusal
from boxd.gate.names import StandInNames
from boxd.gate.proxy import ProxySettings
from boxd.model.config import Config, GateConfig
from boxd.model.hosts import parse_rule
from boxd.policy.addresses import hosts_in
from boxd.policy.hosts import may_reach, rule_for
from boxd.policy.narrowing import excess

PUBLIC = ["93.184.215.14", "2606:2800:21f:cb07::1", "::ffff:93.184.215.14", "64:ff9b::5db8:d70e"]
PRIVATE = ["10.0.0.5", "172.31.255.255", "192.168.1.1", "100.64.0.1", "fd12::1", "::ffff:10.0.0.5", "2002:a00:5::"]
NEITHER = [
    *(
        "127.0.0.1",
        "127.9.9.9",
        "::1",
        "::ffff:127.0.0.1",
        "0.0.0.0",
        "0.0.0.1",
        "::",
        "::127.0.0.1",
        "64:ff9b::7f00:1",
    ),
    *("169.254.169.254", "fe80::1", "::ffff:169.254.169.254", "2002:a9fe:a9fe::", "64:ff9b:1::a9fe:a9fe"),
    *("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254"),
    *("224.0.0.1", "255.255.255.255", "240.0.0.1", "ff02::1", "fec0::1", "2001:0:4136:e378:8000:63bf:80ff:fffe"),
]


@pytest.mark.parametrize(
    ("entry", "reached"),
    [("*", PUBLIC), ("*.example.com", PUBLIC), ("a.example.com=public", PUBLIC), ("api.example.com", PUBLIC + PRIVATE)],
)
def test_what_a_wildcard_and_a_name_reach(entry, reached):
    assert [each for each in PUBLIC + PRIVATE + NEITHER if may_reach(parse_rule(entry), ip_address(each))] == reached


def test_an_explicit_address_is_reached_and_no_other():
    everything = list(map(ip_address, PUBLIC + PRIVATE + NEITHER))
    for address in everything:
        assert [each for each in everything if may_reach(parse_rule(f"db={address}"), each)] == [address]
    assert [str(each) for each in everything if may_reach(parse_rule("localhost:1"), each)] == ["127.0.0.1"]


def test_the_machines_own_public_address_counts_as_private():
    own = ip_address(PUBLIC[0])
    assert [may_reach(parse_rule(entry), own, {own}) for entry in ("*", "a.example.com")] == [False, True]


@given(
    st.ip_addresses(v=4)
    | st.sampled_from(["10.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16"]).flatmap(
        lambda network: st.ip_addresses(network=network)
    )
)
def test_no_way_to_wrap_an_ipv4_address_gets_a_wildcard_further(address):
    rule = parse_rule("*")
    assert not may_reach(rule, address) or not (address.is_private or address.is_loopback or address.is_link_local)
    for wrapped in (0xFFFF << 32 | int(address), 0x64FF9B << 96 | int(address), 0x2002 << 112 | int(address) << 80):
        assert may_reach(rule, IPv6Address(wrapped)) == may_reach(rule, address)


@pytest.mark.parametrize(
    ("entry", "host", "port", "is_allowed"),
    [
        *(("a.com", "a.com", port, port != 8080) for port in (80, 443, 8080)),
        *(("a.com:22", "a.com", port, port == 22) for port in (22, 443)),
        *(("a.com", host, 443, False) for host in ("b.a.com", "ba.com", "a.com.evil.com")),
        *(("*.a.com", host, 443, host.endswith("b.a.com")) for host in ("b.a.com", "c.b.a.com", "a.com", "ba.com")),
        *(("*", host, 443, host == "a.com") for host in ("a.com", "localhost", "93.184.215.14")),
    ],
)
def test_which_names_and_ports_an_entry_matches(entry, host, port, is_allowed):
    assert bool(rule_for([parse_rule(entry)], host, port)) == is_allowed


def test_entries_as_people_write_them_are_the_clean_ones(plan):
    written = [
        " API.Example.com. ",
        "api.example.com",
        "bücher.example:08080",
        "127.0.0.1:5432",
        "db=[::1]",
        "\u00a0*.A.com",
    ]
    clean = ["api.example.com", "xn--bcher-kva.example:8080", "localhost:5432", "db=::1", "*.a.com"]
    assert plan(network=written).session.network_setting == clean


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        *((entry, "not a URL or a range") for entry in ("https://me:hunter2@a.com/v1", "10.0.0.0/8")),
        *((entry, "by itself") for entry in ("on", "none", "HOST")),
        *((entry, "HOST[:PORT][=ADDRESS]") for entry in ("", "a.com:0", "a.com:65536", "a.com:*", "::1", "a.com=")),
        *((entry, "not a host name") for entry in ("a*.com", "*a.com", "a..com", "a.com b.com", "1.2.3", "2130706433")),
        ("*.a.com=10.0.0.1", "a wildcard cannot have an address"),
        ("db=other.com", "must be an IP address"),
        ("localhost", "needs a port"),
        ("0.0.0.0:80", "NAME=ADDRESS"),
        ("straße.example", "xn--"),
    ],
)
def test_a_bad_entry_is_refused_with_the_way_to_write_it(plan, entry, said):
    with pytest.raises(InvalidSpecError) as error:
        plan(install_network=[entry])
    assert error.value.message.startswith("box.install_network: ")
    assert said in error.value.message
    assert "hunter2" not in error.value.message


def test_a_list_has_a_stated_limit(plan):
    assert len(plan(network=[f"h{number}.com" for number in range(100)]).session.hosts) == 100
    with pytest.raises(InvalidSpecError, match="up to 100"):
        plan(network=[f"h{number}.com" for number in range(101)])


BOUNDED = {"profiles": {"default": {"ceilings": {"network": ["*.a.com", "db.b.com:5432", "localhost:1"]}}}}


@pytest.mark.parametrize("profile", ["default", "network"])
def test_a_profile_bounds_the_hosts_and_a_shipped_one_is_no_way_around_it(plan, profile):
    for within in ("off", "deny", ["*.a.com", "*.x.a.com", "x.a.com:443", "db.b.com:5432", "localhost:1"]):
        assert plan(config=BOUNDED, profile=profile, network=within).session.network_setting == within
    for beyond in ("on", ["*"], ["a.com"], ["x.a.com:22"], ["db.b.com"], ["localhost:2"], ["x.a.com=127.0.0.1"]):
        with pytest.raises(ProfileViolationError, match="beyond the hosts"):
            plan(config=BOUNDED, profile=profile, network=beyond)
    assert not plan(config=BOUNDED, profile=profile).session.network


def test_a_name_that_only_a_wildcard_admits_reaches_no_more_than_the_wildcard(plan):
    rules = plan(config=BOUNDED, network=["x.a.com", "db.b.com:5432"]).session.hosts
    assert [may_reach(rule, ip_address("10.0.0.5")) for rule in rules] == [False, True]


def test_no_spec_gets_past_a_ceiling_or_a_lock_that_says_public(plan):
    def profile(**settings):
        return {"profiles": {"default": settings}}

    for ceiling, asked in (("a.com=public", "a.com"), ("a.com", "a.com=public")):
        (rule,) = plan(config=profile(ceilings={"network": [ceiling]}), network=[asked]).session.hosts
        assert not may_reach(rule, ip_address("10.0.0.5"))
    with pytest.raises(ProfileViolationError):
        plan(config=profile(ceilings={"network": ["a.com=public"]}), network=["a.com=10.0.0.5"])
    with pytest.raises(ProfileViolationError):
        plan(config=profile(locked=["network"], defaults={"network": ["a.com=public"]}), network=["a.com"])


def test_a_process_that_could_reach_a_private_address_has_more_than_public_gives(plan):
    assert excess(plan(network=["a.com"]), plan(network=["a.com=public"])) == "network"
    assert excess(plan(network=["a.com=public"]), plan(network=["a.com"])) is None


def test_a_bounded_network_cannot_be_on_by_default_and_deny_passes_a_lock_on_off(plan):
    with pytest.raises(ValueError, match=r"defaults\.install_network"):
        Config(profiles={"default": {"ceilings": {"install_network": ["a.com"]}}})
    assert plan(profile="offline", network="deny").session.hosts == ()
    with pytest.raises(ProfileViolationError):
        plan(profile="offline", network=["a.com"])


def test_names_that_a_wildcard_matches_are_bounded_and_no_address_comes_to_mean_another():
    names = StandInNames([parse_rule("*.a.com"), parse_rule("b.com")])
    listed, addresses = names.address_of("b.com"), [names.address_of(f"n{each}.a.com") for each in range(10_001)]
    assert len({listed, *addresses}) == 10_002
    assert [names.host_at(each) for each in (listed, *addresses[:2])] == ["b.com", None, "n1.a.com"]


@given(st.binary(max_size=40), st.integers(0, 30))
def test_no_packet_makes_the_dns_fail(noise, at):
    query = dns.message.make_query("b.com", "A", id=1).to_wire()
    with contextlib.closing(Gate([parse_rule("*")], GateConfig(), {}, lambda refusal: None)) as gate:
        reply = answer_query(query[:at] + noise + query[at + len(noise) :], gate.resolve)
    assert reply is None or dns.message.from_wire(reply).flags & dns.flags.QR


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("--url=HTTPS://Api.a.com/v1?next=x", ["api.a.com"]),
        ("postgresql+asyncpg://me:p@ss@db.a.com/x", ["db.a.com:5432"]),
        ("mongodb://a.com:1,b.com/x", ["a.com:1", "b.com:27017"]),
        ("http://127.0.0.1 ws://[::1]:9", ["localhost:80"]),
        ("postgres://me:4321/rest@db.a.com/x https://a.com:1/@me", ["a.com:1"]),
        ("http://host.docker.internal:11434", ["host.docker.internal:11434=127.0.0.1"]),
        ("file:///a sqlite:///b odd://c https://* https://a=1.2.3.4 redis://me:pa/ss@d https://${secret:X}", []),
    ],
)
def test_the_hosts_that_urls_name(text, hosts):
    assert list(hosts_in(text)) == hosts


@pytest.mark.parametrize(
    ("profile", "said"),
    [
        ({"defaults": {"network": ["a.test"]}}, "run `boxd edit name --network a.test --network b.test`."),
        ({"ceilings": {"network": ["*.test"]}}, "To allow it, run `boxd edit name --network b.test`."),
        ({"ceilings": {"network": ["a.test"]}}, "add it to the ceilings of the profile 'own' in boxd.toml, and run"),
        ({"locked": ["network"]}, "The profile 'own' locks box.network. To allow it, choose another."),
    ],
)
def test_a_refusal_names_a_step_that_the_profile_would_let_through(plan, profile, said):
    ceiling = plan(profile="own", config={"profiles": {"own": profile}}).network_ceilings["network"]
    assert said in Refusal("Refused.", "b.test").explained(ceiling, "name").text


def test_allowing_an_installer_one_more_host_keeps_those_of_its_profile(plan):
    config = {"profiles": {"default": {"defaults": {"install_network": ["a.test"]}}}}
    said = Refusal("Refused.", "b.test").explained(plan(config=config).network_ceilings["install_network"], "name").text
    assert "`boxd edit name --install-network a.test --install-network b.test`" in said


def test_no_proxy_takes_a_range_of_addresses():
    proxies = ProxySettings({"HTTPS_PROXY": "proxy", "NO_PROXY": "a.test, 10.0.0.0/8"})
    assert [proxies.proxy_for(host, 5432) for host in ("10.0.0.5", "11.0.0.5", "a.test")] == [None, "proxy", None]
