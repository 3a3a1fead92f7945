from lbservice.base.address import Address
from lbservice.registry.events import CloseOrder


class Flows:
    accepted = 0

    def count_on(self, server: Address) -> int:
        return 0

    def last_byte(self, server: Address) -> float:
        return float("-inf")

    def close(self, order: CloseOrder) -> int:
        return 0
