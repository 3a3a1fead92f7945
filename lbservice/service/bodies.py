"""Request bodies. One declaration gives a body's keys, how each is read, and its OpenAPI schema.

msgspec does not decode them, since people type them: "Timeout": "1m30s" and "force": "yes" are accepted.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct, structs

from lbservice.base.documents import parse_json
from lbservice.base.errors import BadInput
from lbservice.base.text import exact_span
from lbservice.config import values
from lbservice.config.fields import Fields

B = TypeVar("B", bound="Body")

ADDRESS = {"type": "string", "format": "host-port", "examples": ["10.0.0.1:6443"]}
_NULL = {"type": "null"}


def _spelled(read: Callable[[object], object], *forms: Mapping[str, Any]) -> Meta:
    return Meta(extra={"read": read}, extra_json_schema={"anyOf": list(forms)})


def _duration(value: object) -> float:
    """The commands of every release send seconds with a decimal point, such as 3000.0 for --timeout 50m."""
    return values.seconds_in(value) if isinstance(value, float) else values.duration(value)


_SECONDS = (
    "Seconds. A whole number that looks like milliseconds, such as 30000, needs a unit or a decimal point."
)

Duration = Annotated[
    Any,
    _spelled(
        _duration,
        {"type": "number", "minimum": 0, "maximum": values.LONGEST_DURATION, "description": _SECONDS},
        {"type": "string", "format": "time-span", "examples": ["250ms", "1m30s"]},
        _NULL,
    ),
]
DrillLength = Annotated[
    Any,
    _spelled(
        _duration,
        {"type": "number", "minimum": 0, "maximum": values.LONGEST_DRILL},
        {"type": "string", "format": "drill-length", "examples": ["15s"]},
        _NULL,
    ),
]
Reason = Annotated[
    Any, _spelled(values.reason, {"type": "string", "maxLength": values.LONGEST_REASON}, _NULL)
]
Flag = Annotated[
    Any,
    _spelled(
        values.boolean,
        {"type": ["boolean", "null"]},
        {"enum": [0, 1]},
        {"type": "string", "format": "yes-no"},
    ),
]
Addresses = Annotated[
    Any,
    _spelled(values.addresses, {"type": "array", "items": ADDRESS, "maxItems": values.MAX_SERVERS}, ADDRESS),
]


class Body(Struct, forbid_unknown_fields=True):
    def check(self, fields: Fields) -> None:
        """Raises if its values do not fit together."""


class Nothing(Body):
    pass


class DrainBody(Body):
    """How to drain a server."""

    timeout: Annotated[
        Duration,
        Meta(
            description="How long open connections may stay. The default is the pool's `drain_timeout`, or"
            " `over` if that is longer."
        ),
    ] = None
    over: Annotated[
        Duration,
        Meta(
            description="Close the connections gradually, during this long before the deadline. With 0,"
            " they are all closed at the deadline."
        ),
    ] = 0.0
    reason: Annotated[Reason, Meta(description="A note to keep in the history.")] = ""
    force: Annotated[Flag, Meta(description="Drain the server even if no other server works.")] = False

    def check(self, fields: Fields) -> None:
        if self.timeout is not None and self.over > self.timeout:
            over, timeout = exact_span(self.over), exact_span(self.timeout)
            raise fields.error("over", f"{over} is longer than the deadline, {timeout}, and does not fit")


class FailbackBody(Body):
    """How quickly to move the connections."""

    over: Annotated[
        Duration,
        Meta(description="Close the connections gradually, over this long. With 0, they are all closed now."),
    ] = 0.0


class DrillBody(Body):
    """The drill that is about to begin."""

    seconds: Annotated[DrillLength, Meta(description="How long the server will look hung.")] = msgspec.field(
        default=15.0, name="for"
    )

    def check(self, fields: Fields) -> None:
        if self.seconds > values.LONGEST_DRILL:
            raise fields.error("for", f"a drill lasts {exact_span(values.LONGEST_DRILL)} at most")


class ServersBody(Body):
    """A pool's new list of servers."""

    servers: Annotated[Addresses, Meta(description="The servers, each as host:port.")]


class AddBody(Body):
    address: Addresses


class RemoveBody(Body):
    force: Flag = False


class DefaultBody(Body):
    """A pool's new default server."""

    address: Annotated[
        Any,
        _spelled(values.address, ADDRESS, _NULL),
        "nullable",
        Meta(description="The server, as host:port. Null leaves the pool with no default server."),
    ]


def read_fields(body: type[B], fields: Fields) -> B:
    found = {}
    for field in structs.fields(body):
        _, spelling, *marks = get_args(field.type)
        if not field.required:
            found[field.name] = fields.get(field.encode_name, spelling.extra["read"], field.default)
        elif "nullable" in marks and fields.mentions(field.name):
            found[field.name] = fields.get(field.name, spelling.extra["read"], None)
        else:
            found[field.name] = fields.need(field.name, spelling.extra["read"])
    read = body(**found)
    read.check(fields)
    return read


def read_json(body: type[B], data: bytes) -> B:
    keys = [field.encode_name for field in structs.fields(body)]
    table = parse_json(data, "the body") if data.strip() else {}
    if table is None:
        table = dict.fromkeys(keys)
    if not isinstance(table, dict):
        raise BadInput("the body must be a JSON object")
    return read_fields(body, Fields(table, keys))
