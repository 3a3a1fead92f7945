from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.cli.advice import fix_for


def test_every_cause_has_advice_of_its_own():
    advice = {fix_for(Fault(Outcome.ERROR, "", cause)) for cause in [*Cause, None]}
    assert len(advice) == len(Cause) + 1
