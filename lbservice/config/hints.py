"""What to say about a key that the settings do not have."""

from collections.abc import Collection, Mapping

from lbservice.config.fields import fold

_HAPROXY = {
    "bind": "use listen",
    "frontend backend": "use a table such as [pools.api], with listen and servers",
    "global defaults": "there is no such section; each pool has its own settings",
    "mode": "there is no such setting, since every pool is TCP",
    "balance roundrobin leastconn": 'use policy = "spread", or prefer for balance first',
    "weight weights": "there are no weights; see policy and prefer",
    "backup": "use default, which names the server to use when no other is good",
    "maxconn": "use max_connections",
    "retries redispatch": "there is no such setting, since every server is always tried",
    "httpchk http-check uri": 'use check.path, with check.type = "http" unless the check has check-ssl',
    "check-ssl ssl": 'use check.type = "https"; the clients\' own TLS passes through untouched',
    "ca-file": "use check.ca",
    "crt": "use check.cert",
    "verify": "servers are verified unless check.insecure is true",
    "sni check-sni verifyhost": "use check.server_name",
    "inter fastinter downinter": "use check.interval",
    "timeout": "use connect_timeout, idle_timeout or check.timeout",
    "timeout-connect": "use connect_timeout",
    "timeout-check": "use check.timeout",
    "timeout-client timeout-server timeout-tunnel": "use idle_timeout",
    "timeout-client-fin timeout-server-fin": "use half_close_timeout",
    "send-proxy send-proxy-v2": "use proxy_protocol",
    "slowstart": "use warm_up",
    "on-marked-down on-marked-up": "there is no such setting, since clients always leave a bad server",
    "resolvers server-template": "use discovery.name",
    "stats": "use admin.listen",
    "stick-table stick cookie": "there are no sticky sessions",
    "option": "see the table of HAProxy's options in docs/migrating.md",
}

# A word that starts with a table's name and a dot is meant only there.
_GUESSES = {
    "port": 'write the port in the address, as in listen = "127.0.0.1:7445", or use check.port',
    "host address": "write host:port in listen or servers; check.server_name is the name to verify",
    "interval": "use check.interval, or discovery.interval",
    "token": "put the token in a file, and name that in check.token_file or admin.token_file",
    "check.retries": "use fall and rise",
    "check.mode check.protocol check.scheme": "use type",
    "discovery.file": "use path",
    "log.file log.path": "the log goes to standard output; twistd has --logfile",
    "admin.port monitor.port admin.host monitor.host": 'use listen, as in listen = "127.0.0.1:9180"',
}


def hints_for(tables: Mapping[str, Collection[str]]) -> dict[str, str]:
    """By folded key. ``tables`` has the keys of each table, for one that is put in the wrong table."""
    places: dict[str, list[str]] = {}
    for table, keys in tables.items():
        for key in keys:
            places.setdefault(fold(key), []).append(table)
    misplaced = {key: f"it belongs {' or '.join(where)}" for key, where in places.items()}
    known = _HAPROXY | _GUESSES
    return misplaced | {fold(word): hint for words, hint in known.items() for word in words.split()}
