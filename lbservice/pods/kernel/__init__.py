"""Speaks to Linux's packet filter and connection tracking, over netlink.

We never run the ``nft`` program. Its releases store notes in the kernel that crash older releases, so an
``nft`` of ours could stop the node's kube-proxy, and a newer one on the node could stop ours.
"""
