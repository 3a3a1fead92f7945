"""What JSON Schema cannot say: our string formats, which numbers need a unit, and that ``over`` must fit."""

import schemathesis
from hypothesis import strategies

for name, spellings in {
    "host-port": ["127.0.0.1:1", "[::1]:2", " https://127.0.0.2:3 "],
    "ip-and-port": ["127.0.0.1:1", "[::1]:2"],
    "drill-length": ["5s", "1m", ""],
    "time-span": ["0", "250ms", "1m30s", "2 minutes", ""],
    "moment": ["2026-03-01T12:00:00Z", "2026-03-01", "2h"],
    "yes-no": ["yes", "No", "true", "off"],
}.items():
    schemathesis.openapi.format(name, strategies.sampled_from(spellings))


@schemathesis.hook
def filter_case(context, case):
    body = case.body if isinstance(case.body, dict) else {}
    if any(type(value) is int and value >= 1000 for value in body.values()):
        return False
    return body.get("timeout") is None or not body.get("over")
