"""Client TLS: what we trust, who we say we are, and the check of a server's identity."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL, crypto
from service_identity import CertificateError, VerificationError
from service_identity.cryptography import verify_certificate_hostname, verify_certificate_ip_address
from twisted.internet.interfaces import IOpenSSLClientConnectionCreator
from zope.interface import implementer

from lbservice.base.address import as_ip
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import printable

# By OpenSSL's X509_V_ERR number.
_VERIFY_ERRORS = {
    9: ("is not valid yet; compare the two clocks", Cause.NOT_YET_VALID),
    10: ("has expired", Cause.EXPIRED),
    26: ("is not meant for a server", None),
    **dict.fromkeys((2, 7, 18, 19, 20, 21), ("is not signed by the configured CA", Cause.UNTRUSTED)),
}
# The TLS alerts with which a server refuses our certificate, or the lack of one.
_CERTIFICATE_ALERTS = {42, 43, 44, 45, 46, 48, 116}


@dataclass(frozen=True, slots=True)
class Pem:
    data: bytes = field(repr=False)
    # Where it came from, for error messages.
    source: str

    def certificates(self) -> list[x509.Certificate]:
        try:
            return x509.load_pem_x509_certificates(self.data)
        except ValueError:
            raise BadInput(f"{self.source} holds no whole PEM certificate") from None

    def private_key(self) -> Any:
        try:
            return load_pem_private_key(self.data, password=None)
        except TypeError:
            raise BadInput(f"{self.source} is encrypted; give the key without a passphrase") from None
        except (ValueError, UnsupportedAlgorithm):
            raise BadInput(f"{self.source} holds no whole PEM private key") from None


def use_key_pair(context: SSL.Context, cert: Pem, key: Pem) -> x509.Certificate:
    """Present this certificate, with its intermediates. Returns the leaf."""
    leaf, *chain = cert.certificates()
    try:
        context.use_certificate(leaf)
        for link in chain:
            context.add_extra_chain_cert(link)
        context.use_privatekey(key.private_key())
        context.check_privatekey()
    except (SSL.Error, TypeError) as error:
        raise BadInput(
            f"{key.source} is not a usable key for {cert.source}: {describe_tls_error(error)}"
        ) from None
    return leaf


class ClientTls:
    """Building one may read the system's trust store, so do it off the reactor."""

    def __init__(self, ca: Pem | None, cert: Pem | None, key: Pem | None, verify: bool) -> None:
        self.verify = verify
        self.client_expiry: float | None = None
        self.context = SSL.Context(SSL.TLS_CLIENT_METHOD)
        self.context.set_min_proto_version(SSL.TLS1_2_VERSION)
        if ca is not None:
            store = self.context.get_cert_store()
            assert store is not None
            # As in Go, an intermediate in the bundle is trusted without its root.
            store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
            for authority in ca.certificates():
                store.add_cert(crypto.X509.from_cryptography(authority))
        elif verify:
            self.context.set_default_verify_paths()
        if cert is not None:
            self.client_expiry = expiry_of(use_key_pair(self.context, cert, key or cert))


@implementer(IOpenSSLClientConnectionCreator)
class Handshake:
    """One connection's handshake. The server must prove that it is one of ``names``.

    Twisted's own creator accepts a trusted certificate that has no usable subjectAltName.
    """

    def __init__(self, tls: ClientTls, names: Sequence[str]) -> None:
        self._tls = tls
        self._names = [name.rstrip(".") for name in names]
        self.certificate: x509.Certificate | None = None
        self.refusal: Fault | None = None
        self._alert: int | None = None

    def clientConnectionForTLS(self, protocol: object) -> SSL.Connection:
        connection = SSL.Connection(self._tls.context)
        if server_name := next((name for name in self._names if as_ip(name) is None), None):
            connection.set_tlsext_host_name(server_name.encode())
        connection.set_verify(SSL.VERIFY_PEER, self._verify)
        connection.set_info_callback(self._note_alert)
        return connection

    def fault_of(self, error: SSL.Error) -> Fault:
        cause = Cause.CLIENT_CERTIFICATE if self._alert in _CERTIFICATE_ALERTS else None
        if self._alert is None and self.certificate is None:
            cause = Cause.NOT_TLS
        return Fault(Outcome.ERROR, f"TLS failed: {describe_tls_error(error)}", cause)

    def _note_alert(self, _: SSL.Connection, where: int, alert: int) -> None:
        if where == SSL.SSL_CB_READ_ALERT:
            self._alert = alert & 0xFF

    def _verify(self, _: SSL.Connection, cert: crypto.X509, code: int, depth: int, trusted: int) -> bool:
        if depth == 0:
            with suppress(ValueError, x509.InvalidVersion):
                self.certificate = cert.to_cryptography()
        if not self._tls.verify:
            return True
        if not trusted:
            return self._refuse(*_VERIFY_ERRORS.get(code, (f"does not verify (OpenSSL error {code})", None)))
        if depth > 0:
            return True
        if self.certificate is None:
            return self._refuse("cannot be parsed", None)
        if any(covers(self.certificate, name) for name in self._names):
            return True
        names = printable(", ".join(names_in(self.certificate)), 150) or "no name at all"
        return self._refuse(f"is not for {self._names[0]}, but for {names}", Cause.WRONG_NAME)

    def _refuse(self, why: str, cause: Cause | None) -> bool:
        self.refusal = Fault(Outcome.ERROR, f"its certificate {why}", cause)
        return False


def covers(certificate: x509.Certificate, host: str) -> bool:
    verify = verify_certificate_hostname if as_ip(host) is None else verify_certificate_ip_address
    try:
        verify(certificate, host)
    except (VerificationError, CertificateError, ValueError, x509.DuplicateExtension):
        return False
    return True


def names_in(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (x509.ExtensionNotFound, x509.DuplicateExtension, ValueError):
        return []
    return [
        *(f"DNS:{name}" for name in names.get_values_for_type(x509.DNSName)),
        *(f"IP:{ip}" for ip in names.get_values_for_type(x509.IPAddress)),
    ]


def expiry_of(certificate: x509.Certificate) -> float:
    return certificate.not_valid_after_utc.timestamp()


def describe_tls_error(error: BaseException) -> str:
    queue = error.args[0] if error.args else None
    return str(queue[-1][-1] if isinstance(queue, list) and queue else error)
