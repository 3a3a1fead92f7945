"""The nodes-by-servers picture. Like nodes share a row, so its size does not grow with the fleet's."""

from collections import defaultdict
from dataclasses import dataclass

from lbservice.operator.nodes import Fleet, Node
from lbservice.operator.progress import Standing, progress_of
from lbservice.operator.servers import ServerSummary, ServerView, view_of
from lbservice.operator.summary import group_key

_MOST_COLUMNS = 9
_MOST_ZONES = 8
_MOST_ROWS = 12


@dataclass(frozen=True, slots=True, order=True)
class Cell:
    is_idle: bool
    view: ServerView


@dataclass(frozen=True, slots=True)
class LikeNodes:
    key: str
    nodes: list[Node]
    # Nodes with no current report have no cells, and a standing instead.
    cells: tuple[Cell, ...]
    standing: Standing | None


@dataclass(frozen=True, slots=True)
class Zone:
    name: str
    rows: list[LikeNodes]

    @property
    def size(self) -> int:
        return sum(len(row.nodes) for row in self.rows)

    @property
    def shown(self) -> list[LikeNodes]:
        largest = {row.key for row in sorted(self.rows, key=lambda row: -len(row.nodes))[:_MOST_ROWS]}
        return [row for row in self.rows if row.key in largest]


def columns_of(servers: list[ServerSummary]) -> list[ServerSummary]:
    """Not those that only one node knows, which are among its differences."""
    shared = [server for server in servers if not server.only_node]
    ranked = sorted(shared, key=lambda server: (not server.drained, -len(server.knowing)))
    kept = {server.address for server in ranked[:_MOST_COLUMNS]}
    return [server for server in servers if server.address in kept]


def picture(fleet: Fleet, columns: list[ServerSummary]) -> list[Zone]:
    by_zone = len({node.zone for node in fleet.nodes}) <= _MOST_ZONES
    groups = defaultdict(list)
    for node, verdict in progress_of(fleet).verdicts:
        report = node.current if verdict.standing is Standing.DONE else None
        seen = [report.server(column.address) for column in columns] if report else []
        cells = tuple(Cell(not (server and server.used), view_of(server)) for server in seen)
        groups[node.zone if by_zone else "", "" if report else verdict.standing, cells].append(node)
    zones = defaultdict(list)
    for likeness, nodes in sorted(groups.items(), key=lambda group: group[0]):
        zone, standing, cells = likeness
        zones[zone].append(
            LikeNodes(group_key(likeness), nodes, cells, Standing(standing) if standing else None)
        )
    return [Zone(name, zones[name]) for name in sorted(zones, key=lambda name: (not name, name))]
