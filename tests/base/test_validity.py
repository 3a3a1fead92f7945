"""When the end of a certificate is worth a warning."""

import pytest

from lbservice.base.validity import Validity
from lbservice.reporting.explain import expiry_warning

DAY = 86400


@pytest.mark.parametrize(
    ("days", "days_left", "warns"),
    [(1, 0.9, False), (1, 0.11, False), (1, 0.09, True), (1, -1, True), (365, 15, False), (365, 13, True)],
)
def test_a_short_lived_certificate_is_judged_by_the_share_that_is_left(days, days_left, warns):
    warning = expiry_warning("it", Validity(0, days * DAY), (days - days_left) * DAY)
    assert (warning is not None) == warns
