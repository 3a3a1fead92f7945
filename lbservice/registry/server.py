"""An earlier home of ``Drain``."""

from lbservice.registry.state import Drain

__all__ = ["Drain"]
