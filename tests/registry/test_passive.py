"""A server of a strict pool that answers that it is not to be used."""

from lbservice.base.outcome import Outcome
from lbservice.registry import Status
from tests.registry.test_states import PASS, Pool
from tests.support.world import A, B

DECLINED, TIMEOUT = Outcome.DECLINED, Outcome.TIMEOUT


def test_it_takes_fall_other_failures_in_a_row_to_degrade_the_pool():
    pool = Pool(strict=True)
    pool.check(A, PASS, PASS)
    pool.check(B, DECLINED, DECLINED, DECLINED)
    for outcome in (TIMEOUT, TIMEOUT, DECLINED, TIMEOUT, TIMEOUT):
        pool.check(B, outcome)
        assert pool.registry.status is Status.OK and pool.registry.dial_order() == [A]
    pool.check(B, TIMEOUT)
    assert pool.registry.status is Status.DEGRADED
    pool.check(B, DECLINED)
    assert pool.registry.status is Status.OK
