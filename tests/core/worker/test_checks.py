"""The checks that a harness makes on its outputs, each of which must be able to fail."""

import math

from veribench.core.harness import Validator

import numpy as np
import pytest

REFERENCE = np.random.default_rng(0).normal(size=(64, 10))


@pytest.mark.parametrize(
    ("method", "good", "bad"),
    [
        ("expect_finite", [{"a": (1, np.ones(2))}], [{"a": (1, np.array([1, np.inf]))}]),
        ("expect_finite", [0.0], [None]),
        ("expect_equal", [np.array([3]), 3], [np.array([3, 4]), 3]),
        ("expect_equal", ["a", "a"], ["a", "b"]),
        ("expect_in", [1, [1, 2]], [3, [1, 2]]),
        ("expect_between", [1, 0, 2], [math.nan, 0, 2]),
        ("expect_shape", [np.ones((2, 3)), (2, 3)], [np.ones((2, 3)), (3, 2)]),
    ],
)
def test_every_check_passes_and_fails(method, good, bad):
    expect = getattr(Validator(), method)
    assert (expect("x", *good), expect("x", *bad)) == (True, False)


def one_row_off():
    output = REFERENCE.copy()
    output[40] *= 1.6
    return output


@pytest.mark.parametrize(
    ("output", "reference", "detail"),
    [
        (REFERENCE * 1.2, REFERENCE, "relative error 0.2,"),
        (REFERENCE[::-1], REFERENCE, "relative error 1.5"),
        (one_row_off(), REFERENCE, "one row is off"),
        (REFERENCE * math.nan, REFERENCE, "NaN"),
        (REFERENCE[:1], REFERENCE, "shapes"),
        (REFERENCE * 4e-9, REFERENCE * 4e-9, "proves nothing"),
    ],
)
def test_parity_can_fail(output, reference, detail):
    v = Validator(0.1)
    assert not v.expect_close("parity", output, reference)
    assert detail in v.checks[0].detail
    assert all(map(math.isfinite, v.metrics.values()))


def test_parity_metrics_are_recorded():
    v = Validator(0.1)
    assert v.expect_close("parity", {"a": [REFERENCE * 1.05]}, REFERENCE)
    assert v.metrics == pytest.approx({"parity_relative_error": 0.05, "parity_cosine": 1})


def test_a_reference_of_nans_is_reported_as_nan():
    v = Validator(0.1)
    assert not v.expect_close("parity", np.ones(3), np.full(3, np.nan))
    assert v.checks[0].detail == "the output or the reference is NaN or infinite"


@pytest.mark.parametrize(
    ("got", "wanted", "passes"),
    [
        ([999] * 10, [998] * 10, False),  # near as numbers
        ([900, *[0] * 99], [0] * 100, True),  # far as numbers, and all zero
        (["cat", "dog"], ["cat", "cat"], False),
        (np.array([199] * 10, np.uint8), np.array([200] * 10, np.uint8), True),  # pixels
        ([-np.inf, 1.0], [-np.inf, 1.0], True),
        ([-np.inf, 1.0], [1.0, -np.inf], False),
    ],
)
def test_indices_are_compared_as_indices(got, wanted, passes):
    assert Validator(0.02).expect_close("parity", np.asarray(got), np.asarray(wanted)) == passes
