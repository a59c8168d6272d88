from ilod.report.series import Estimate
from ilod.report.tables import cell


def test_a_fall_that_rounds_to_zero_has_no_sign():
    assert (cell(-0.04), str(Estimate(-0.04, None)), cell(-0.06)) == ("0.0", "0.0", "-0.1")
