"""Client TLS: what we trust, who we say we are, and the check of a server's identity.

The aim is to accept the servers that kubectl accepts, and no others.
"""

import re
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ec import SECP256R1
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL, crypto
from twisted.internet.interfaces import IOpenSSLClientConnectionCreator
from zope.interface import implementer

from lbservice.base.address import as_ip
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import printable
from lbservice.base.validity import Validity
from lbservice.net.certificate import Certificate, read_certificate

_PEM_CERTIFICATE = re.compile(rb"-----BEGIN (?:X509 )?CERTIFICATE-----[^-]*(?:-----END [A-Z0-9 ]+-----)?")
# Like Go, level 1 takes RSA keys from 1024 bits, and no SHA-1 signature.
_CIPHERS = b"DEFAULT:@SECLEVEL=1"

# catch_warnings is not safe across threads.
_WARNING_FILTERS = threading.Lock()
# Trying a CA costs a signature check on the reactor.
_MOST_ISSUERS_TRIED = 8

# OpenSSL's X509_V_ERR numbers.
_WRONG_PURPOSE = 26
_NO_ISSUER = (7, 20, 21)
_UNTRUSTED = ("is not signed by the configured CA", Cause.UNTRUSTED)
_NOT_A_CA = ("may not sign certificates", Cause.NOT_A_CA)
_UNKNOWN_EXTENSION = ("has a critical extension that clients do not know", Cause.BAD_CERTIFICATE)
_VERIFY_ERRORS = {
    9: ("is not valid yet; compare the two clocks", Cause.NOT_YET_VALID),
    10: ("has expired", Cause.EXPIRED),
    25: ("allows fewer CAs below it than the chain has", Cause.NOT_A_CA),
    34: _UNKNOWN_EXTENSION,
    68: ("is signed with a broken hash, such as SHA-1", Cause.WEAK),
    **dict.fromkeys((*_NO_ISSUER, 2, 18, 19), _UNTRUSTED),
    **dict.fromkeys((24, 32, 79), _NOT_A_CA),
    **dict.fromkeys((66, 67), ("has a key that is too short", Cause.WEAK)),
    **dict.fromkeys((47, 48, 49, 51, 52, 53), ("has a name that its CA forbids", Cause.NAME_NOT_PERMITTED)),
}
_MALFORMED = ("breaks the rules of X.509", Cause.BAD_CERTIFICATE)
# The TLS alerts with which a server refuses our certificate, or the lack of one.
_CERTIFICATE_ALERTS = {42, 43, 44, 45, 46, 48, 116}


@dataclass(frozen=True, slots=True)
class Pem:
    data: bytes = field(repr=False)
    # Where it came from, for error messages.
    source: str

    def certificates(self) -> list[crypto.X509]:
        with suppress(crypto.Error):
            if blocks := _PEM_CERTIFICATE.findall(self.data):
                return [crypto.load_certificate(crypto.FILETYPE_PEM, block) for block in blocks]
        form = "that is text from BEGIN CERTIFICATE to END CERTIFICATE"
        raise BadInput(f"{self.source} holds no whole PEM certificate", form)

    def private_key(self) -> Any:
        try:
            return load_pem_private_key(self.data, password=None)
        except TypeError:
            raise BadInput(f"{self.source} is encrypted; give the key without a passphrase") from None
        except (ValueError, UnsupportedAlgorithm):
            fix = "give the key's own file as key, in the form that starts with BEGIN PRIVATE KEY"
            raise BadInput(f"{self.source} holds no whole PEM private key", fix) from None


def _converted(certificate: crypto.X509) -> x509.Certificate:
    # cryptography warns of serial 0, which the CAs of k3s and of older kubeadm have.
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        return certificate.to_cryptography()


def use_key_pair(context: SSL.Context, cert: Pem, key: Pem) -> Validity:
    """Present this certificate, with its intermediates. Returns when it is valid."""
    loaded, *chain = cert.certificates()
    try:
        leaf = _converted(loaded)
        context.use_certificate(leaf)
        for link in chain:
            # The peer must have the root already, so one that cryptography refuses can be left out.
            with suppress(ValueError, x509.InvalidVersion):
                context.add_extra_chain_cert(_converted(link))
        context.use_privatekey(key.private_key())
        context.check_privatekey()
    except (ValueError, x509.InvalidVersion):
        raise BadInput(f"{cert.source} holds a certificate that cannot be parsed") from None
    except (SSL.Error, TypeError) as error:
        raise BadInput(
            f"{key.source} is not a usable key for {cert.source}: {describe_tls_error(error)}"
        ) from None
    return Validity(leaf.not_valid_before_utc.timestamp(), leaf.not_valid_after_utc.timestamp())


def _new_context() -> SSL.Context:
    context = SSL.Context(SSL.TLS_CLIENT_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_cipher_list(_CIPHERS)
    return context


@cache
def _without_post_quantum() -> SSL.Context:
    """pyOpenSSL can offer only one group or all. P-256 is the one that TLS 1.3 requires of servers."""
    context = _new_context()
    context.set_tmp_ecdh(SECP256R1())
    return context


class ClientTls:
    """Trusts ``ca``, or else the system's CAs. Building one blocks."""

    def __init__(self, ca: Pem | None, cert: Pem | None, key: Pem | None, verify: bool) -> None:
        self.verify = verify
        self.context = _new_context()
        self._by_subject: dict[bytes, list[tuple[crypto.X509, Certificate]]] = {}
        store = self.context.get_cert_store()
        assert store is not None
        # As in Go, an intermediate in the bundle is trusted without its root.
        store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
        for authority in ca.certificates() if ca else []:
            store.add_cert(authority)
            with suppress(ValueError):
                fields = read_certificate(authority)
                self._by_subject.setdefault(fields.subject, []).append((authority, fields))
        if verify and ca is None:
            self.context.set_default_verify_paths()
        self.client_validity = use_key_pair(self.context, cert, key or cert) if cert else None

    def has_issuer_of(self, leaf: crypto.X509, issuer_name: bytes) -> bool:
        """Go tries every CA with the issuer's name. OpenSSL tries one, and only if its key id matches.

        They differ after a CA's certificate was renewed, or while a bundle holds an old CA and a new one.
        """
        for loaded, fields in self._by_subject.get(issuer_name, [])[:_MOST_ISSUERS_TRIED]:
            with suppress(ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
                signed = _converted(leaf)
                signed.verify_directly_issued_by(_converted(loaded))
                digest = signed.signature_hash_algorithm
                is_strong = digest is None or digest.digest_size >= 32
                if is_strong and not fields.constrains_names and _is_usable_root(loaded, fields):
                    return True
        return False


def _is_usable_root(loaded: crypto.X509, fields: Certificate) -> bool:
    key = _converted(loaded).public_key()
    if isinstance(key, RSAPublicKey) and key.key_size < 1024:
        return False
    store = crypto.X509Store()
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)
    store.add_cert(loaded)
    try:
        crypto.X509StoreContext(store, loaded).verify_certificate()
    except crypto.X509StoreContextError:
        return False
    return _flaw_in(fields, is_issuer=True) is None


def _flaw_in(certificate: Certificate, is_issuer: bool) -> tuple[str, Cause] | None:
    """Go's rules, where OpenSSL's differ."""
    if not certificate.may_serve:
        return ("is not meant for a server", Cause.WRONG_USAGE)
    if is_issuer and not certificate.may_sign:
        return _NOT_A_CA
    return _UNKNOWN_EXTENSION if certificate.has_foreign_critical_extension else None


@implementer(IOpenSSLClientConnectionCreator)
class Handshake:
    """One connection's handshake. The server must prove that it is one of ``names`` or ``other_names``.

    Only ``names`` are offered in SNI, which may make a server choose another certificate.
    Twisted's own creator accepts a trusted certificate that has no usable subjectAltName.
    """

    def __init__(
        self,
        tls: ClientTls,
        names: Sequence[str],
        other_names: Sequence[str] = (),
        alpn: bytes = b"",
        is_small: bool = False,
    ) -> None:
        self._is_small = is_small
        self._tls = tls
        self._names = [*names, *other_names]
        self._server_name = next((name.rstrip(".") for name in names if as_ip(name) is None), None)
        self._alpn = alpn
        self._alert: int | None = None
        self.certificate: Certificate | None = None
        self.refusal: Fault | None = None

    @property
    def is_answered(self) -> bool:
        """Whether the hello got through, whatever came of it."""
        return bool(self.certificate or self.refusal) or self._alert is not None

    @property
    def was_too_small(self) -> bool:
        """The server requires a group that the small hello leaves out."""
        return self._is_small and self._alert is not None and self.certificate is None

    def clientConnectionForTLS(self, protocol: object, sock: Any = None) -> SSL.Connection:
        connection = SSL.Connection(_without_post_quantum() if self._is_small else self._tls.context, sock)
        if self._is_small:
            # It keeps the first context's groups, and takes the trust and the certificate from this one.
            connection.set_context(self._tls.context)
        if self._server_name:
            connection.set_tlsext_host_name(self._server_name.encode())
        if self._alpn:
            connection.set_alpn_protos([self._alpn])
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

    def _verify(self, _: SSL.Connection, loaded: crypto.X509, code: int, depth: int, trusted: int) -> bool:
        flaw: tuple[str, Cause] | None
        try:
            certificate = read_certificate(loaded)
        except ValueError as error:
            flaw = (f"cannot be parsed: {printable(str(error), 80)}", Cause.BAD_CERTIFICATE)
        else:
            if depth == 0:
                self.certificate = certificate
            flaw = _flaw_in(certificate, is_issuer=depth > 0)
            # OpenSSL's idea of purpose takes in nsCertType and keyUsage, which Go ignores.
            excused = trusted or code == _WRONG_PURPOSE
            if depth == 0 and code in _NO_ISSUER:
                excused = self._tls.has_issuer_of(loaded, certificate.issuer)
            if not excused:
                flaw = _VERIFY_ERRORS.get(code, _MALFORMED)
            if depth == 0:
                flaw = flaw or self._wrong_name(certificate)
        if flaw is None or not self._tls.verify:
            return True
        why, cause = flaw
        whose = "its CA's" if depth > 0 and cause is not Cause.UNTRUSTED else "its"
        cause = Cause.EXPIRED_CA if depth > 0 and cause is Cause.EXPIRED else cause
        self.refusal = Fault(Outcome.ERROR, f"{whose} certificate {why}", cause)
        return False

    def _wrong_name(self, certificate: Certificate) -> tuple[str, Cause] | None:
        if any(map(certificate.covers, self._names)):
            return None
        names = printable(", ".join(certificate.names), 150) or "no name at all"
        return (f"is not for {self._names[0]}, but for {names}", Cause.WRONG_NAME)


def describe_tls_error(error: BaseException) -> str:
    queue = error.args[0] if error.args else None
    return str(queue[-1][-1] if isinstance(queue, list) and queue else error)
