"""The admin site's tokens and certificate, read from the files that the settings name. Blocks."""

from dataclasses import dataclass, field

from OpenSSL import SSL

from lbservice.base.errors import BadInput, blaming
from lbservice.config.credentials import SecretReader
from lbservice.config.settings import AdminSettings
from lbservice.net.tls import use_key_pair


@dataclass(frozen=True, slots=True)
class AdminSecrets:
    token: str | None = field(repr=False)
    read_token: str | None = field(repr=False)
    tls: SSL.Context | None = field(compare=False)
    # Of every file, so that a renewed certificate compares as a change.
    digest: bytes = field(default=b"", repr=False)


def load_admin_secrets(admin: AdminSettings) -> AdminSecrets:
    files = SecretReader()
    with blaming("admin.token_file"):
        token = files.token(admin.token_file)
    with blaming("admin.read_token_file"):
        reader = files.token(admin.read_token_file)
        if reader and reader == token:
            raise BadInput("it holds the admin token, so it could do more than read")
    tls = None
    with blaming("admin.key"):
        key = files.pem(admin.key)
    with blaming("admin.cert"):
        if cert := files.pem(admin.cert):
            tls = SSL.Context(SSL.TLS_SERVER_METHOD)
            tls.set_min_proto_version(SSL.TLS1_2_VERSION)
            use_key_pair(tls, cert, key or cert)
    return AdminSecrets(token, reader, tls, files.digest.digest())
