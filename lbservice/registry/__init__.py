"""Every decision about one pool. There is no I/O here: facts and a time go in, events and orders come out.

Theory of operation
-------------------

Check agents and the proxy report *facts*: a check ended, a dial failed, a connection opened or closed.
Discovery and operators report *changes*: a new list, a drain, a failback. ``Registry`` hands each to the part
that it concerns, and then *settles*: it works out again all that follows from the servers' records.

``rules``       Every number that tunes the decisions.
``states``      The seven states that operators see, and the table of moves between them.
``server``      One server. It has three small records:
``health``        what checks and dials say of it now, in named phases;
``suspicion``     what clients have met there that the checks have not;
``setbacks``      its recent failures, which earn hold-down and use up its grace.
``roster``      The servers of the pool. It makes each move, and records each event.
``evidence``    Which facts count, and what they do to those records and to the state.
``placement``   Where a new connection goes, and which server is ACTIVE.
``racing``      Who may join a race for one client, and the budget for repeated ClientHellos.
``pace``        How soon a server is checked, and on what connection.
``closing``     When open connections are closed. ``eviction`` paces a closing that has a deadline.
``stampede``    The guard that spreads clients who bring down one server after another.
``preference``  Moves open connections back to the preferred servers.
``drains``      Operators' drains, local and fleet-wide.
``failback``    Operators' failbacks.

Two questions are kept apart. *Where does a new connection go?* is only ever an ordering: health moves a
server down the order, and never out of it, so checks cannot cause an outage. *Must an open connection be
closed?* is asked by ``advance``, which the driver calls whenever ``wake`` asks and at ``next_deadline``, so
clients are freed whether or not new ones arrive. Failure closes a connection only when another server has
been seen working meanwhile. A strict pool gives up both of those cautions on purpose.
"""
