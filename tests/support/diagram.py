"""Draws the state diagram of docs/behaviour.md from the registry's table."""

from lbservice.registry.states import TRANSITIONS, State


def state_diagram():
    lines = ["```mermaid", "stateDiagram-v2", "    direction LR"]
    for trigger, (sources, target) in TRANSITIONS.items():
        if len(sources) > len(State) // 2:
            name, others = (
                f"any_{trigger.name.lower()}",
                " and ".join(s.name for s in State if s not in sources),
            )
            lines += [
                f'    state "any but {others}" as {name}',
                f"    {name} --> {target.name}: {trigger.value}",
            ]
        else:
            lines += [f"    {source.name} --> {target.name}: {trigger.value}" for source in sorted(sources)]
    return "\n".join([*lines, "```"])


if __name__ == "__main__":
    print(state_diagram())
