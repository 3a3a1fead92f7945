"""What to change when a check's type does not fit the port that it asks."""

from lbservice.base.outcome import Cause
from lbservice.config.settings import PoolSettings

# A port of the wrong kind gives these, but so may the right one when its server is in trouble.
AMBIGUOUS = (Cause.HUNG_UP, Cause.BAD_REQUEST)


def wrong_port_advice(pool: PoolSettings, check_type: str, cause: Cause | None) -> str | None:
    """None if this cause is no sign of a wrong port. It never advises the type that is in use."""
    if cause is Cause.NOT_TLS:
        return f"the port does not speak TLS; {_without_tls(pool, check_type)}"
    if cause not in (Cause.NOT_HTTP, *AMBIGUOUS) or check_type == "tcp":
        return None
    ways = []
    if check_type == "http":
        ways.append(f"if the port speaks TLS, set {_type(pool, 'https')} and {pool.label('check.ca')}")
    elif cause is Cause.HUNG_UP:
        ways.append(f"if the port does not speak TLS, {_without_tls(pool, check_type)}")
        ways.append(f"if it wants a client certificate, set {pool.label('check.cert')}")
    if check_type != "tls":
        in_file = " in a settings file" if pool.labels else ""
        other_port = (
            f"if the server answers HTTP on another port, as etcd does with --listen-client-http-urls, "
            f"set {pool.label('check.port')}{in_file} to that one"
        )
        ways.insert(0 if pool.discovery.type == "etcd" else len(ways), other_port)
        bare = _type(pool, "tls" if check_type == "https" else "tcp")
        ways.append(f"if it speaks no HTTP at all, set {bare} with no {pool.label('check.path')}")
    return "; ".join(ways)


def _without_tls(pool: PoolSettings, check_type: str) -> str:
    """The TLS settings must go too, since a plain check refuses them."""
    tls_settings = " and ".join(pool.label(f"check.{key}") for key in pool.check.tls_keys)
    if check_type == "http":
        # Such a check speaks TLS only to the traffic port, beside a health port of its own.
        return f"remove {tls_settings}"
    advice = f"set {_type(pool, 'http' if check_type == 'https' else 'tcp')}"
    return f"{advice}, and remove {tls_settings}" if tls_settings else advice


def _type(pool: PoolSettings, check_type: str) -> str:
    """As this pool's user would write it."""
    label = pool.label("check.type")
    return f"{label} {check_type}" if pool.labels else f'{label} = "{check_type}"'
