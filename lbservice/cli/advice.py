"""What the doctor tells its user to do about a failed check, dial or request."""

from lbservice.base.outcome import Cause, Fault, Finding, Outcome

_BY_CAUSE = {
    Cause.NO_SUCH_NAME: "correct the name, add it to DNS or /etc/hosts, or use an IP address",
    Cause.PROXY: "check the proxy setting, and that the proxy runs and allows this port",
    Cause.PROXY_TLS: "check that the proxy speaks TLS, and that this host or check.ca trusts its certificate",
    Cause.NOT_TLS: "the port does not speak TLS; correct the server's port, or remove the TLS settings",
    Cause.NOT_HTTP: "the port does not speak HTTP/1.1; correct the server's port",
    Cause.HUNG_UP: "check the server's port and whether it speaks TLS, and see the server's own log",
    Cause.UNTRUSTED: "set check.ca (--ca) to the CA that signed the server's certificate",
    Cause.WRONG_NAME: "add that name to the certificate, or set check.server_name to one that it has",
    Cause.EXPIRED: "renew the server's certificate",
    Cause.EXPIRED_CA: "renew the CA's certificate, here and in the chain that the server sends",
    Cause.WEAK: "issue that certificate again, with SHA-256 and an RSA key of 2048 bits or an ECDSA key",
    Cause.WRONG_USAGE: "issue that certificate again, with serverAuth in its extendedKeyUsage",
    Cause.NOT_A_CA: "issue the CA's certificate again, with CA:TRUE, keyCertSign and a path length that fits",
    Cause.NAME_NOT_PERMITTED: (
        "issue the server's certificate again, with only the names that its CA may sign for"
    ),
    Cause.BAD_CERTIFICATE: "issue that certificate again; openssl x509 -text shows what it holds",
    Cause.NOT_YET_VALID: "correct this node's clock, or the server's",
    Cause.CLIENT_CERTIFICATE: (
        "set check.cert and check.key (--cert, --key) to a pair that the server accepts"
    ),
    Cause.FORBIDDEN: "give credentials that may read the list of servers",
    Cause.NO_SUCH_PATH: "correct check.path (--check-path)",
    Cause.BAD_REQUEST: "the server rejects the request; check whether the port speaks TLS",
    Cause.NOT_READY: "the server says that it is not ready; see its own log",
    Cause.LEARNER: "promote it with etcdctl member promote, or take it off the list",
    Cause.NO_SPACE: "etcd is out of space; run etcdctl compact, etcdctl defrag and etcdctl alarm disarm",
}
_BY_OUTCOME = {
    Outcome.OWN_ADDRESS: "name the real server, not the balancer",
    Outcome.REFUSED: "start the server, or correct its port",
    Outcome.UNAUTHORIZED: "set check.cert, check.token_file or kubeconfig; until then the check sees a hang, "
    "but not whether the server is ready",
    Outcome.SHUTDOWN: "wait for the server to come back",
    Outcome.TIMEOUT: (
        "check the routes and firewalls between this node and the server, that the server is not hung, "
        "and that the check's type fits the port"
    ),
}
_OTHERWISE = "check the address and the check's type, and see the server's own log"


def fix_for(found: Fault | Finding) -> str:
    return _BY_CAUSE[found.cause] if found.cause else _BY_OUTCOME.get(found.outcome, _OTHERWISE)
