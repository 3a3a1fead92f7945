"""Draws the state diagram in docs/behaviour.md, and the order of servers in docs/rules.md.

The order comes from the registry's own table. The simulator holds its transitions to the diagram.
"""

from lbservice.registry import ACTIVE, FAILED, HEALTHY, PREFERRED, RECOVERING, STANDBY, UNCHECKED, State
from lbservice.registry.order import Criterion, Group, Mode

# From which states, to which, and when.
TRANSITIONS = [
    ({STANDBY}, UNCHECKED, "joins the list"),
    ({UNCHECKED, FAILED}, RECOVERING, "a check passes"),
    ({RECOVERING}, PREFERRED, "rise passes in a row, when new or restarted"),
    ({RECOVERING}, HEALTHY, "rise passes in a row, after errors or timeouts"),
    ({PREFERRED}, HEALTHY, "60 s go by"),
    ({PREFERRED, HEALTHY}, ACTIVE, "takes the traffic"),
    ({ACTIVE}, HEALTHY, "drained, removed or passed over"),
    (set(State) - {STANDBY, FAILED}, FAILED, "fall failures, a shutdown or a failed dial"),
    (set(State) - {STANDBY}, STANDBY, "leaves the list, and is kept"),
]


def state_diagram():
    lines = ["```mermaid", "stateDiagram-v2", "    direction LR"]
    for sources, target, when in TRANSITIONS:
        if len(sources) > len(State) // 2:
            name, others = (
                "any_fell" if target is FAILED else "any_kept",
                " and ".join(s.name for s in State if s not in sources),
            )
            lines += [
                f'    state "any but {others}" as {name}',
                f"    {name} --> {target.name}: {when}",
            ]
        else:
            lines += [f"    {source.name} --> {target.name}: {when}" for source in sorted(sources)]
    return "\n".join([*lines, "```"])


_AMONG = {
    ~Group(0): "all servers",
    ~Group.FAILING: "good and unproven servers",
    Group.GOOD: "good servers",
    Group.UNPROVEN: "unproven servers",
    Group.FAILING: "last resorts",
}
_WHEN = {
    ~Mode(0): "always",
    ~Mode.GUARD: "the stampede guard is off",
    Mode.FAILOVER: "the policy is `failover`",
    ~Mode.FAILOVER: "the policy is `spread`, or the stampede guard is on",
}


def order_table():
    rows = [f"| {c.value.in_words} | {_AMONG[c.value.among]} | {_WHEN[c.value.modes]} |" for c in Criterion]
    return "\n".join(["| What puts a server first | Among | When |", "|---|---|---|", *rows])


if __name__ == "__main__":
    print(state_diagram(), order_table(), sep="\n\n")
