"""Certificates for tests."""

import itertools
import ssl
from datetime import UTC, datetime, timedelta

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

LOOPBACK_NAMES = ("localhost", "::1", *(f"127.0.0.{n}" for n in range(1, 10)))


class Pki:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.authority = trustme.CA()
        self.ca = folder / "ca.crt"
        self.authority.cert_pem.write_to_path(self.ca)
        self._numbers = itertools.count()

    def _file(self, data):
        path = self.folder / f"{next(self._numbers)}.pem"
        path.write_bytes(data)
        return path

    def issue(self, *names, issuer=None, **options):
        """One PEM file with the key, the certificate and its chain."""
        leaf = (issuer or self.authority).issue_cert(*names, **options)
        return self._file(leaf.private_key_and_cert_chain_pem.bytes())

    def issue_raw(self, common_name, organization=None, alt_names=()):
        """With exactly this subject and these alternative names, however unusable."""
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.load_pem_x509_certificate(self.authority.cert_pem.bytes())
        subject = [x509.NameAttribute(NameOID.COMMON_NAME, common_name)]
        if organization:
            subject.append(x509.NameAttribute(NameOID.ORGANIZATION_NAME, organization))
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer.subject,
            x509.Name(subject),
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(hours=1),
            now + timedelta(days=300),
        )
        if alt_names:
            builder = builder.add_extension(x509.SubjectAlternativeName(alt_names), critical=False)
        signer = serialization.load_pem_private_key(self.authority.private_key_pem.bytes(), None)
        pem = serialization.Encoding.PEM
        private = key.private_bytes(
            pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )
        return self._file(builder.sign(signer, hashes.SHA256()).public_bytes(pem) + private)

    def serving(self, pem=None, wants_client=False):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem or self.issue(*LOOPBACK_NAMES))
        if wants_client:
            context.verify_mode = ssl.CERT_REQUIRED
            self.authority.configure_trust(context)
        return context

    def trusting(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        return context
