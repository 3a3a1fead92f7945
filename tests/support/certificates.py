"""Certificates written out by hand, since libraries refuse to make the odd ones."""

import base64
import ipaddress
import itertools
import os
import random
import ssl
from datetime import UTC, datetime, timedelta
from functools import cache

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa

SERVER_AUTH, CLIENT_AUTH, ANY_USAGE = "2b06010505070301", "2b06010505070302", "551d2500"
_ALGORITHMS = {
    (False, "sha256"): "06082a8648ce3d040302",
    (False, "sha1"): "06072a8648ce3d0401",
    (True, "sha256"): "06092a864886f70d01010b0500",
}


def der(tag, *parts):
    content = b"".join(parts)
    size = len(content)
    length = bytes([size]) if size < 128 else b"\x81%c" % size if size < 256 else b"\x82" + size.to_bytes(2)
    return bytes([tag]) + length + content


def oid(digits):
    return der(6, bytes.fromhex(digits))


def extension(digits, value, critical=None):
    flag = b"" if critical is None else der(1, b"\xff" if critical else b"\0")
    return der(0x30, oid(digits), flag, der(4, value))


def general_name(typed):
    kind, _, value = typed.partition(":")
    if kind == "IP":
        return der(0x87, ipaddress.ip_address(value).packed)
    return der({"email": 0x81, "DNS": 0x82, "URI": 0x86}[kind], value.encode())


def names(*typed, **options):
    return extension("551d11", der(0x30, *map(general_name, typed)), **options)


def usages(*digits):
    return extension("551d25", der(0x30, *map(oid, digits)))


def key_usage(bits):
    return extension("551d0f", der(3, bytes([(bits & -bits).bit_length() - 1, bits])), True)


def is_ca(path_length=None):
    limit = b"" if path_length is None else der(2, bytes([path_length]))
    return extension("551d13", der(0x30, der(1, b"\xff"), limit), True)


def netscape_client(**options):
    return extension("6086480186f8420101", der(3, b"\7\x80"), **options)


def permits(typed):
    return extension("551d1e", der(0x30, der(0xA0, der(0x30, general_name(typed)))), True)


def key_id(value):
    return extension("551d0e", der(4, value))


def issuer_key_id(value):
    return extension("551d23", der(0x30, der(0x80, value)))


@cache
def rsa_key(bits):
    """From primes of our own, since cryptography makes no key under 1024 bits."""
    odd = (random.Random(seed).getrandbits(bits // 2) | 3 << bits // 2 - 2 | 1 for seed in itertools.count())
    p, q = itertools.islice((n for n in odd if pow(2, n - 1, n) == 1), 2)
    d = pow(65537, -1, (p - 1) * (q - 1))
    public = rsa.RSAPublicNumbers(65537, p * q)
    return rsa.RSAPrivateNumbers(p, q, d, d % (p - 1), d % (q - 1), pow(q, -1, p), public).private_key()


class Cert:
    """Self-signed, unless it has an ``issuer``. With no extensions it is of version 1."""

    def __init__(
        self, name, *extensions, issuer=None, key=None, serial=None, days=(-1, 300), digest="sha256"
    ):
        self.key = key or ec.generate_private_key(ec.SECP256R1())
        self.subject = der(0x30, der(0x31, der(0x30, oid("550403"), der(0x0C, name.encode()))))
        issuer = issuer or self
        is_rsa, hashing = isinstance(issuer.key, rsa.RSAPrivateKey), getattr(hashes, digest.upper())()
        algorithm = der(0x30, bytes.fromhex(_ALGORITHMS[is_rsa, digest]))
        times = (f"{datetime.now(UTC) + timedelta(day):%y%m%d%H%M%SZ}".encode() for day in days)
        signed = der(
            0x30,
            der(0xA0, der(2, b"\2")) if extensions else b"",
            der(2, b"\1" + os.urandom(8) if serial is None else serial.to_bytes(signed=True)),
            algorithm,
            issuer.subject,
            der(0x30, *(der(0x17, time) for time in times)),
            self.subject,
            self.key.public_key().public_bytes(
                serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
            ),
            der(0xA3, der(0x30, *extensions)) if extensions else b"",
        )
        signature = issuer.key.sign(
            signed, *((padding.PKCS1v15(), hashing) if is_rsa else [ec.ECDSA(hashing)])
        )
        body = base64.encodebytes(der(0x30, signed, algorithm, der(3, b"\0", signature)))
        self.pem = b"-----BEGIN CERTIFICATE-----\n" + body + b"-----END CERTIFICATE-----\n"

    def write(self, path, *chain):
        """With its chain and its key."""
        key = self.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        path.write_bytes(b"".join(cert.pem for cert in (self, *chain)) + key)
        return path


def serving_anything(path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    context.load_cert_chain(path)
    return context
