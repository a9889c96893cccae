"""The search for guilty nodes, on a reference that is a function of its planted values."""

import numpy as np
import pytest

from onnxscript_nanfix.comparing.comparer import Tolerance
from onnxscript_nanfix.comparing.searching import Error, Search

RIGHT, WRONG = [np.float32([1])], [np.float32([2])]
ERRORS = [Error({place: np.float32(0)}, "value", False) for place in range(7)]


def spoilt_by(*places):
    return Search(lambda values: WRONG if values.keys() >= {*places} else RIGHT, RIGHT, Tolerance())


@pytest.mark.parametrize("places", [(0, 1), (2, 6), (0, 3, 4), tuple(range(7))])
def test_errors_that_do_harm_only_together(places):
    search = spoilt_by(*places)
    assert not list(search.guilty_alone(ERRORS))
    assert search.guilty_together(ERRORS) == [ERRORS[each] for each in places]


def test_harmless_errors_and_rounding_convict_nothing():
    assert not spoilt_by("another").guilty_together(ERRORS)
    search = spoilt_by(3)
    assert list(search.guilty_alone(ERRORS)) == [ERRORS[3]]
    search.is_rounding = lambda _: True
    assert not [*search.guilty_alone(ERRORS), *search.guilty_together(ERRORS)]


@pytest.mark.parametrize("suspects", [{1, 4, 5}, set()])
def test_the_onset_is_found_with_or_without_a_suspect(suspects):
    trace = dict.fromkeys(range(7), np.float32(0))
    assert spoilt_by(4).onset(trace, suspects, 2) == 4
    assert spoilt_by("another").onset(trace, suspects, 2) is None
