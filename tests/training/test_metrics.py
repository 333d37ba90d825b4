import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cotbox_clinic.training.evaluation import metrics


def test_exact_match_ignores_case_punctuation_and_articles():
    assert metrics.is_exact_match("The Liver.", "liver")
    assert not metrics.is_exact_match("yes and no", "yes")


def test_recall_and_f1_are_over_distinct_words():
    answer, reference = "left left lung and heart", "Left Lung, Right Lung"
    assert metrics.compute_word_recall(answer, reference) == pytest.approx(2 / 3)
    assert metrics.compute_word_f1(answer, reference) == pytest.approx(2 * 2 / (4 + 3))


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5), min_size=1))
def test_auc_is_the_share_of_pairs_in_order(positives, negatives):
    pairs = [(high > low) + (high == low) / 2 for high in positives for low in negatives]
    present = np.array([True] * len(positives) + [False] * len(negatives))
    assert metrics.compute_auc(np.array(positives + negatives, float), present) == pytest.approx(np.mean(pairs))


def test_bootstrap_interval_matches_normal_interval_with_clusters():
    values = np.random.default_rng(1).normal(size=300)
    error = 1.96 * values.std() / 300**0.5
    expected = pytest.approx((values.mean() - error, values.mean() + error), abs=0.015)
    assert metrics.compute_bootstrap_interval(lambda rows: values[rows].mean(), range(300)) == expected
    assert (
        metrics.compute_bootstrap_interval(lambda rows: values.repeat(4)[rows].mean(), np.arange(300).repeat(4))
        == expected
    )


def test_fit_logistic_recovers_coefficients():
    rng = np.random.default_rng(0)
    inputs = np.stack([np.ones(20_000), rng.normal(size=20_000)], axis=1)
    outcomes = rng.random(20_000) < 1 / (1 + np.exp(-inputs @ [0.5, -2.0]))
    assert metrics.fit_logistic(inputs, outcomes, np.ones(20_000)) == pytest.approx([0.5, -2.0], abs=0.1)
