"""Which lbservice this is."""

from importlib.metadata import version

VERSION = version("lbservice")
