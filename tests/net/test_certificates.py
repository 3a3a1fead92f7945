"""Odd certificates, given to real kubectl and to our check. The two must agree."""

import subprocess
import warnings

import pytest
import pytest_twisted
from twisted.internet import reactor

from lbservice.base.address import Address, ResolvedAddress
from lbservice.base.clock import within
from lbservice.base.outcome import Cause, Fault
from lbservice.cli.oneshot import Network
from lbservice.config.credentials import load_credentials
from lbservice.config.settings import CheckSettings, DiscoverySettings, PoolSettings
from lbservice.health.probes import NetworkProbe
from tests.support import certificates as c
from tests.support import needs
from tests.support.certificates import Cert, is_ca, names, usages
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.service import environment

IP = "IP:127.0.0.1"
US = names(IP)
OK = None


def leaf(*extensions, ca=None, via=None, bundle=None, host=None, **options):
    """The chain that the server sends, the bundle that clients trust, and the name that they check."""
    ca = ca or Cert("ca", is_ca())
    middle = [] if via is None else [Cert("middle", *via, issuer=ca)]
    server = Cert("127.0.0.1", *extensions, issuer=(middle or [ca])[0], **options)
    return [server, *middle], bundle(ca, *middle) if bundle else [ca], host


def self_signed(*extensions, **options):
    server = Cert("server", *extensions, **options)
    return [server], [server], None


def renewed(*extensions, **options):
    """A leaf whose CA has since got a new certificate for the same key, with another key id."""
    digest = options.pop("digest", "sha256")
    old = Cert("ca", is_ca(), key=options.pop("key", None))
    return leaf(
        options.pop("names", US),
        c.issuer_key_id(b"old"),
        ca=old,
        digest=digest,
        days=options.pop("leaf_days", (-1, 300)),
        bundle=lambda ca: [Cert("ca", c.key_id(b"new"), *extensions, key=ca.key, **options)],
    )


CASES = {
    "ordinary": (OK, lambda: leaf(US, usages(c.SERVER_AUTH))),
    **{
        f"{odd} beside the right name": (OK, lambda odd=odd: leaf(names(odd, IP)))
        for odd in (
            "DNS:*.internal",
            "DNS:127.0.0.1",
            "URI:urn:a:b",
            "DNS:*",
            "DNS:a b..c",
            "DNS:",
            "email:x",
        )
    },
    "a wildcard under a top-level name": (OK, lambda: leaf(names("DNS:*.internal"), host="api.internal")),
    "capitals and an underscore": (OK, lambda: leaf(names("DNS:Api_1.Test"), host="api_1.test")),
    "an IPv4 address written as IPv6": (OK, lambda: leaf(names("IP:::ffff:127.0.0.1"))),
    "nsCertType=client": (OK, lambda: leaf(US, usages(c.SERVER_AUTH), c.netscape_client())),
    "nsCertType=client on the CA": (OK, lambda: leaf(US, ca=Cert("ca", is_ca(), c.netscape_client()))),
    "any extended usage": (OK, lambda: leaf(US, usages(c.ANY_USAGE))),
    "a keyUsage that is not a server's": (OK, lambda: leaf(US, c.key_usage(0x10))),
    "critical=FALSE written out": (OK, lambda: leaf(names(IP, critical=False))),
    "a CA with serial 0": (OK, lambda: leaf(US, ca=Cert("ca", is_ca(), serial=0))),
    "self-signed with serial 0": (OK, lambda: self_signed(US, serial=0)),
    "a CA of version 1": (OK, lambda: leaf(US, ca=Cert("ca"))),
    "a CA of 1024 bits": (OK, lambda: leaf(US, ca=Cert("ca", is_ca(), key=c.rsa_key(1024)))),
    "a key of 1024 bits": (OK, lambda: leaf(US, key=c.rsa_key(1024))),
    "a root that signed itself with SHA-1": (OK, lambda: leaf(US, ca=Cert("ca", is_ca(), digest="sha1"))),
    "only the intermediate is trusted": (OK, lambda: leaf(US, via=[is_ca()], bundle=lambda _, it: [it])),
    "an older CA of the same name first": (OK, lambda: leaf(US, bundle=lambda ca: [Cert("ca", is_ca()), ca])),
    "a renewed CA with another key id": (OK, lambda: renewed(is_ca())),
    "a renewed CA that has expired": (Cause.UNTRUSTED, lambda: renewed(is_ca(), days=(-9, -1))),
    "a renewed CA that is no CA": (Cause.UNTRUSTED, lambda: renewed()),
    "a renewed CA and SHA-1": (Cause.UNTRUSTED, lambda: renewed(is_ca(), digest="sha1")),
    "a renewed CA and an expired leaf": (Cause.EXPIRED, lambda: renewed(is_ca(), leaf_days=(-9, -1))),
    "a renewed CA and another's name": (Cause.WRONG_NAME, lambda: renewed(is_ca(), names=names("DNS:a"))),
    "a renewed CA that forbids a name": (
        Cause.UNTRUSTED,
        lambda: renewed(is_ca(), c.permits("DNS:a.test"), names=names(IP, "DNS:b.test")),
    ),
    "another CA of the same name": (
        Cause.UNTRUSTED,
        lambda: leaf(US, bundle=lambda _: [Cert("ca", is_ca())]),
    ),
    "only a common name": (Cause.WRONG_NAME, lambda: leaf(usages(c.SERVER_AUTH))),
    "the address as a DNS name": (Cause.WRONG_NAME, lambda: leaf(names("DNS:127.0.0.1"))),
    "a wildcard for two labels": (Cause.WRONG_NAME, lambda: leaf(names("DNS:*.test"), host="a.b.test")),
    "a part of a label as wildcard": (Cause.WRONG_NAME, lambda: leaf(names("DNS:a*.test"), host="ab.test")),
    "a lone wildcard": (Cause.WRONG_NAME, lambda: leaf(names("DNS:*"), host="kubernetes")),
    "for clients only": (Cause.WRONG_USAGE, lambda: leaf(US, usages(c.CLIENT_AUTH))),
    "a CA for clients only": (Cause.WRONG_USAGE, lambda: leaf(US, via=[is_ca(), usages(c.CLIENT_AUTH)])),
    "expired": (Cause.EXPIRED, lambda: leaf(US, days=(-9, -1))),
    "not valid yet": (Cause.NOT_YET_VALID, lambda: leaf(US, days=(1, 9))),
    "an expired CA": (Cause.EXPIRED_CA, lambda: leaf(US, ca=Cert("ca", is_ca(), days=(-9, -1)))),
    "a CA of 768 bits": (Cause.WEAK, lambda: leaf(US, ca=Cert("ca", is_ca(), key=c.rsa_key(768)))),
    "a renewed CA of 768 bits": (Cause.UNTRUSTED, lambda: renewed(is_ca(), key=c.rsa_key(768))),
    "signed with SHA-1": (Cause.WEAK, lambda: leaf(US, digest="sha1")),
    "signed by a server": (Cause.NOT_A_CA, lambda: leaf(US, via=[US])),
    "a root with only keyCertSign": (Cause.NOT_A_CA, lambda: leaf(US, ca=Cert("ca", c.key_usage(0x04)))),
    "a chain that is too long": (Cause.NOT_A_CA, lambda: leaf(US, ca=Cert("ca", is_ca(0)), via=[is_ca()])),
    "a name that the CA forbids": (
        Cause.NAME_NOT_PERMITTED,
        lambda: leaf(names(IP, "DNS:b.test"), ca=Cert("ca", is_ca(), c.permits("DNS:a.test"))),
    ),
    "an unknown critical extension": (
        Cause.BAD_CERTIFICATE,
        lambda: leaf(US, c.extension("551d63", b"\5\0", True)),
    ),
    "a critical nsCertType": (Cause.BAD_CERTIFICATE, lambda: leaf(US, c.netscape_client(critical=True))),
    "a name that is not ASCII": (Cause.BAD_CERTIFICATE, lambda: leaf(names(IP, "DNS:é.test"))),
    "a negative serial": (Cause.BAD_CERTIFICATE, lambda: leaf(US, serial=-5)),
}
# Go grew stricter over the years. Whether an older kubectl refuses these depends on the Go that built it.
REFUSED_SINCE_1_33 = {
    "a CA of 768 bits",
    "a renewed CA of 768 bits",
    "a lone wildcard",
    "a negative serial",
    "signed with SHA-1",
    "a renewed CA and SHA-1",
}


async def refusal(pool, server):
    """The cause for which a check of the server fails, if it does."""
    network = Network(reactor, pool, load_credentials(pool))
    probe = NetworkProbe(network.connector, pool, network.credentials, server.address)
    try:
        await within(reactor, 30, probe.check())
    except Fault as fault:
        assert fault.cause and "certificate" in fault.detail and "OpenSSL" not in fault.detail, fault.detail
        return fault.cause
    finally:
        probe.disconnect()
    return None


def pool_of(kubeconfig, discovery="none", **check):
    check = CheckSettings("https", **check)
    return PoolSettings("api", kubeconfig=kubeconfig, check=check, discovery=DiscoverySettings(discovery))


@pytest.mark.parametrize("case", CASES)
@pytest_twisted.ensureDeferred
async def test_we_accept_what_kubectl_accepts_and_name_the_cause_otherwise(case, make_server, tmp_path):
    expected, make = CASES[case]
    (certificate, *chain), bundle, host = make()
    server = make_server(tls=c.serving_anything(certificate.write(tmp_path / "server.pem", *chain)))
    (ca := tmp_path / "ca.crt").write_bytes(b"".join(cert.pem for cert in bundle))
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", server, ca, token="t", tls_server_name=host)
    with warnings.catch_warnings(record=True, action="always") as warned:
        assert await refusal(pool_of(kubeconfig), server) is expected
    assert not [warning for warning in warned if warning.category is not ResourceWarning]
    if case in REFUSED_SINCE_1_33 and needs.kubectl_release() < (1, 33):
        return
    words = [needs.program("kubectl"), f"--kubeconfig={kubeconfig}", "get", "--raw=/readyz"]
    kubectl = subprocess.run(words, capture_output=True, text=True, timeout=60, env=environment(tmp_path))
    assert (kubectl.returncode == 0) == (expected is OK), kubectl.stderr
    assert expected is OK or "x509" in kubectl.stderr


@pytest_twisted.ensureDeferred
async def test_the_documented_difference_an_intermediate_under_a_renewed_ca(make_server, tmp_path):
    ca = Cert("ca", is_ca())
    (certificate, middle), _, _ = leaf(US, ca=ca, via=[is_ca(), c.issuer_key_id(b"old")])
    server = make_server(tls=c.serving_anything(certificate.write(tmp_path / "server.pem", middle)))
    bundle = Cert("ca", is_ca(), c.key_id(b"new"), key=ca.key).write(tmp_path / "ca.crt")
    assert await refusal(pool_of(write_kubeconfig(tmp_path / "k", server, bundle)), server) is Cause.UNTRUSTED


def test_a_client_certificate_may_be_short_and_carry_a_root_with_serial_0(tmp_path):
    ca = Cert("ca", is_ca(), serial=0)
    pem = Cert("client", usages(c.CLIENT_AUTH), issuer=ca, key=c.rsa_key(1024)).write(tmp_path / "pem", ca)
    with warnings.catch_warnings(action="error"):
        credentials = load_credentials(PoolSettings("api", check=CheckSettings("https", ca=pem, cert=pem)))
    assert credentials.access.tls.client_validity


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("front.test", {}, OK),
        ("kubernetes", {}, OK),
        ("kubernetes.default.svc", {}, OK),
        ("worker.test", {}, Cause.WRONG_NAME),
        ("kubernetes", {"discovery": "none"}, Cause.WRONG_NAME),
        ("kubernetes", {"server_name": "front.test"}, Cause.WRONG_NAME),
        ("kubernetes", {"is_front": True}, Cause.WRONG_NAME),
    ],
)
@pytest_twisted.ensureDeferred
async def test_a_discovered_server_may_prove_the_clusters_name(
    name, options, cause, make_server, pki, tmp_path
):
    server, options = make_server(tls=pki.serving(pki.issue(name))), {"discovery": "kubernetes", **options}
    front = server if options.pop("is_front", False) else "front.test:6443"
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", front, pki.ca)
    assert await refusal(pool_of(kubeconfig, **options), server) is cause


def test_each_address_of_the_kubeconfigs_own_server_must_prove_its_name(pki, tmp_path):
    pool = pool_of(write_kubeconfig(tmp_path / "kubeconfig", "front.test:1", pki.ca), "kubernetes")
    access = load_credentials(pool).access
    assert access.other_names_for(Address("192.0.2.1", 1))
    assert not access.other_names_for(ResolvedAddress(Address("front.test", 1), "192.0.2.1"))
