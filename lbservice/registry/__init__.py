"""Every decision about one pool. There is no I/O here: facts and a time go in, events and orders come out.

Theory of operation
-------------------

Check agents and the proxy report *facts*: a check ended, a dial failed, a connection opened or closed.
Discovery and operators report *changes*: a new list, a drain, a failback. ``Registry`` hands each to the part
that it concerns, and then *settles*: it works out again all that follows from the servers' records.

``rules``       Every number that tunes the decisions and the checks.
``states``      The seven states that operators see, and the table of moves between them.
``server``      One server. It has two small records:
``health``        what checks and dials say of it now, in named phases;
``setbacks``      what counts against it while it is good: suspicion, recent falls, and a demotion.
``roster``      The servers of the pool. It makes each move, and records each event.
``evidence``    Which checks and dials count, and what they do to health and to the state.
``blame``       What clients meet, and when that makes a server suspect.
``pace``        When a server is checked, on what connection, and for how long.
``criteria``    The order of servers. ``placement`` applies it, and picks the ACTIVE ones.
``racing``      Who may join a race for one client, and the budget for repeated ClientHellos.
``closing``     When open connections are closed. ``refuge``, ``eviction`` and ``quiet`` are its parts.
``stampede``    The guard that spreads clients who bring down one server after another.
``preference``  Moves open connections back to the preferred servers.
``drains``      Operators' drains, local and fleet-wide.
``failback``    Operators' failbacks.
``rehearsal``   Previews a change, by making it on a copy.
``transfer``    What a handover carries.

Decisions leave with their reasons: a ``Choice`` names the criteria that made it, and a ``Fate`` says when
connections go and why. Whoever explains a decision reads those, and never works it out again.

Two questions are kept apart. *Where does a new connection go?* is only ever an ordering: health moves a
server down the order, and never out of it, so checks cannot cause an outage. *Must an open connection be
closed?* is asked by ``advance``, which the driver calls whenever ``wake`` asks and at ``next_deadline``, so
clients are freed whether or not new ones arrive. Failure closes a connection only when another server has
been seen working meanwhile. A strict pool gives up both of those cautions on purpose.
"""
