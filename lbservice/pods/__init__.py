"""Steers connections to the ``kubernetes`` Service, and to the shared endpoints in ``steer``, in the kernel.

No byte of theirs passes through this process. It only decides, and whenever it cannot, kube-proxy decides as
it would without us. A *flow* is one such connection, as the kernel's connection tracking knows it.

``steering``      Starts and stops the rest, for one pool. The service uses this, ``flows`` and ``status``.
``destinations``  Which addresses are steered, and which servers may stand in for each.
``keeper``        The loop that keeps the rules in force, and reads what happened to the flows.
``observer``      Hands what the kernel says of flows to the four parts below.
``flows``         Counts open flows as connections of their servers, and closes those that the registry names.
``newcomers``     Watches each new flow until its server answers.
``detours``       The clients that are left to kube-proxy, since steering did not work for them.
``masquerading``  Learns whose source addresses kube-proxy hides, so that we hide the same ones.
``status``        Finds what keeps a destination from being steered, and makes the snapshots.
``wording``       What the status and the warnings say.
``kernel/``       All the I/O. Start at ``kernel/rules.py``, which is what the kernel does with a packet.
"""
