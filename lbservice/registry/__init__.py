"""Every decision about one pool. There is no I/O here: facts and a time go in, events and orders come out.

Theory of operation
-------------------

All that is known of a pool is one ``PoolState``. Check agents and the proxy report *facts*: a check ended, a
dial failed, a connection opened or closed. Discovery and operators report *changes*: a new list, a drain, a
failback. ``Registry`` passes each to the function that applies it to the state, and then *settles*: it makes
the decisions that follow, such as which server is ACTIVE.

``registry``  The one door. Code outside this folder calls only ``Registry``, and imports only from here.
``state``     The state, as structs. A preview copies it, and a handover encodes it.
``observe``   Everything that changes a server's health: checks, dials, suspicion and the stampede guard.
``order``     Where a new connection goes, which servers are ACTIVE, and who may join a race.
``closing``   When open connections are closed, and why. ``quiet`` finds a good moment for a planned closing.
``orders``    Changes of the list, failbacks and ``return_after``.
``drains``    Operators' drains, of this node and of the fleet.
``pace``      When a server is checked, on what connection, and for how long.
``rehearsal`` Previews a change, by making it on a copy.
``rules``     Every number that tunes the decisions and the checks.
``events``    What comes out. ``states`` has the seven states that operators see.

Decisions leave with their reasons: a ``Choice`` names the criteria that made it, and a ``Fate`` says when
connections go and why. Whoever explains a decision reads those, and never works it out again.

Two questions are kept apart. *Where does a new connection go?* is only ever an ordering: health moves a
server down the order, and never out of it, so checks cannot cause an outage. *Must an open connection be
closed?* is asked by ``advance``, which the driver calls whenever ``wake`` asks and at ``next_deadline``, so
clients are freed whether or not new ones arrive. Failure closes a connection only when another server has
been seen working meanwhile. A strict pool gives up both of those cautions on purpose.
"""

from lbservice.registry.closing import Fate, Wait
from lbservice.registry.events import ENDED_BY_SERVER, CloseOrder, Event, Kind, Reason, Tally
from lbservice.registry.order import Choice, Criterion
from lbservice.registry.quiet import is_quiet
from lbservice.registry.registry import Registry, Serials
from lbservice.registry.rehearsal import Batch, Change, Destination, Rehearsal, rehearse
from lbservice.registry.rules import Policy, Rules
from lbservice.registry.state import STATE_VERSION, Check, Condition, Drain, Row, Server, ServerKey
from lbservice.registry.states import (
    ACTIVE,
    FAILED,
    GOOD_STATES,
    HEALTHY,
    PREFERRED,
    RECOVERING,
    STANDBY,
    UNCHECKED,
    State,
    Status,
)

__all__ = [
    "ACTIVE",
    "ENDED_BY_SERVER",
    "FAILED",
    "GOOD_STATES",
    "HEALTHY",
    "PREFERRED",
    "RECOVERING",
    "STANDBY",
    "STATE_VERSION",
    "UNCHECKED",
    "Batch",
    "Change",
    "Check",
    "Choice",
    "CloseOrder",
    "Condition",
    "Criterion",
    "Destination",
    "Drain",
    "Event",
    "Fate",
    "Kind",
    "Policy",
    "Reason",
    "Registry",
    "Rehearsal",
    "Row",
    "Rules",
    "Serials",
    "Server",
    "ServerKey",
    "State",
    "Status",
    "Tally",
    "Wait",
    "is_quiet",
    "rehearse",
]
