"""The estimator of `rescore` against scikit-learn."""

from dataclasses import replace

import numpy as np
from helpers.scenes import create_noisy_capture
from sklearn.linear_model import LogisticRegression

from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.support import ClassSupport
from yolo_postopt.ops.rescoring import FEATURES
from yolo_postopt.study.estimators import rescore
from yolo_postopt.study.estimators.base import FitContext


def test_fit_matches_ridge_logistic_regression_on_each_subset(monkeypatch):
    monkeypatch.setattr(rescore, "STATISTICS", replace(STATISTICS, rescore_prior={}))  # scikit-learn shrinks toward 0
    rng = np.random.default_rng(0)
    capture = create_noisy_capture(0, 50, classes=(0,), names=("a",))
    values = (rng.normal(size=(3_000, len(FEATURES))) * rng.uniform(0.3, 2, len(FEATURES))).astype(np.float32)
    values[:, FEATURES.index("bias")] = 1
    is_positive = rng.logistic(values @ rng.normal(0, 0.4, len(FEATURES))) > 0
    targets = np.where(is_positive, rng.choice([0.7, 1], len(values)), 0)
    weights = rng.uniform(0.5, 2, len(values))
    images = rng.integers(0, 50, len(values))
    folds = np.arange(50) % 5
    examples = rescore.TrainingSet(
        features=values, targets=targets, weights=weights, classes=np.zeros(len(values), np.int32), images=images
    )
    context = FitContext(
        capture=capture,
        support=ClassSupport.from_capture(capture),
        baseline_detections=capture.ground_truth,
        image_weights=np.ones(len(capture)),
    )
    subsets = np.arange(-1, 5)[:, None] != np.arange(5)
    models = rescore.RescoreEstimator(context).fit(None, [examples], folds, subsets, exact=True)
    assert models.shape == (6, 1, len(FEATURES))

    penalties = 40 * (values.var(axis=0) + 1e-3)
    penalties[[FEATURES.index("bias"), FEATURES.index("score")]] = 0.1, 4
    for fold, actual in enumerate(models[:, 0], -1):
        rows = folds[images] != fold
        # A soft target is a positive and a negative example; a penalty per feature is a scale per feature.
        oracle = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-9).fit(
            np.tile(values[rows] / np.sqrt(penalties), (2, 1)).astype(np.float64),
            np.repeat([1, 0], rows.sum()),
            np.concatenate([(weights * targets)[rows], (weights * (1 - targets))[rows]]),
        )
        np.testing.assert_allclose(actual, oracle.coef_[0] / np.sqrt(penalties), atol=2e-3)
