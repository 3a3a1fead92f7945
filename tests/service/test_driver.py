"""The driver, on a fake clock."""

import pytest

from tests.support.world import A, B, World


@pytest.mark.parametrize("missing", [1, 3])
def test_an_order_that_closes_too_few_does_not_spin(missing):
    world = World([A]).run(3)
    world.add_clients(3 - missing, retry=None)
    world.set_members([A, B])
    for _ in range(missing):
        world.registry.dial_won(A, world.registry.dial_started(A), world.clock.now)
    world.run(3)

    orders, close = [], world.factory.close

    def counted(*order):
        orders.append(order)
        assert len(orders) < 100, "the driver spins"
        return close(*order)

    world.factory.close = counted
    world.drain(A)
    assert sum(count for _, _, count in world.run(10).closings) == 3 - missing
    assert len(orders) > 2
