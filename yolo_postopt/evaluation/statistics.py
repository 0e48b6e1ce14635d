"""The statistical constants of a study. `results.json` records them under `statistics`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class StatisticsConfig:
    """The constants in the formulas of docs/reference/statistics.md. A `*_deviations` field is in standard errors."""

    # Resampling
    fold_count: int = 5
    bootstrap_count: int = 200
    min_bootstrap_count: int = 40
    confidence_level: float = 0.9
    interval_inflation: float = 1.15  # resampling cross-validated boxes omits the variance of the fits
    prediction_inflation: float = 1.3  # a split that lacks the few crowded images also understates their variance
    max_search_images: int = 2_000
    max_group_discount: int = 10  # a large group, such as a long video, has more information than one image

    # Metrics
    double_label_iou: float = 0.7
    calibration_bin_count: int = 10
    calibration_min_score: float = 0.05  # the many easy boxes below it would hide the error of those that users see

    # The search
    min_searched_trials: int = 40
    futility_deviations: float = 1.25  # half of `selection_bias_deviations`: the lead would have to double

    # Trial selection
    class_weight_prior_count: int = 20
    selection_bias_deviations: float = 2.5
    complexity_deviations: float = 0.1
    min_pass_gain: float = 0.001  # the mAP that a further forward pass must add
    # The mean and standard deviation, over data sets, of the gain of a pretrained step that is not fitted to labels.
    pretrained_gain: tuple[float, float] = (0.008, 0.005)
    max_credit_deviations: float = 1.645
    redundancy_penalty: float = 0.4
    redundancy_threshold_ratio: float = 0.9
    class_iou_min_count: int = 100
    class_iou_deviations: float = 2.5
    class_iou_min_gain: float = 1e-3

    # Thresholds
    min_threshold: float = 0.01  # boxes below it count for mAP only
    threshold_temperature: float = 0.15
    threshold_prior_count: int = 100
    raising_prior_count: int = 8
    lowering_prior_count: int = 80

    # Constraints
    batch_failure_rate: float = 0.05  # half of what the guarantee allows: the design effect is an estimate
    precision_significance_ratio: float = 0.25  # one image can add any number of false positives, unlike misses
    precision_start_ratio: float = 1.5
    max_precision_starts: int = 8
    design_effect_prior_count: float = 1.0
    design_effect_degrees: float = 1.6  # Student's quantile at 1% is the normal one times 1 + this over the degrees

    # Untuned classes
    rare_class_count: int = 15
    rare_class_ratio: float = 0.25
    min_small_classes: int = 10  # with this many small classes, cross-validation does test the recipe on such classes

    # Trust. In each pair of counts, trust is 0 up to the first and 1 from the second.
    trust_radius: float = 0.5
    trust_label_counts: tuple[float, float] = (2, 60)
    trust_image_counts: tuple[float, float] = (1, 30)
    trust_class_counts: tuple[float, float] = (2, 60)

    # The data of a learned step
    subsampling_score: float = 0.05
    min_sampling_rate: float = 1 / 16
    # A label counts for `scale_range` if at least `size_min_count` labels are within `size_radius` of its size.
    size_radius: float = 0.25
    size_min_count: float = 3.5
    size_margin: float = 0.1
    size_outlier_fraction: float = 0.01

    # The fit of `refine`. A ridge is the weight of a squared distance from the prior, against a loss summed over boxes.
    refine_localization_weight: float = 0.9
    refine_duplicate_weight: float = 100.0
    refine_box_weight: float = 2.0
    refine_iou_smoothing: float = 0.08
    refine_class_weight_power: float = 0.75
    refine_ridges: tuple[float, float] = (80.0, 10.0)  # without images and with many: the network overfits few labels
    refine_ridge_image_count: int = 40  # at which the ridge is halfway between them
    refine_term_ridges: tuple[float, float] = (20.0, 1.0)  # without labels and with many
    refine_term_ridge_label_count: int = 4  # at which a class's ridge is halfway between them
    refine_calibration_ridge: float = 6.0
    refine_learning_rate: float = 0.007
    refine_term_learning_rate: float = 0.03
    refine_step_count: int = 200
    refine_batch_size: int = 512
    refine_max_classes: int = 100

    # The fit of `rescore`
    rescore_ridge: float = 40.0  # on standardized features
    rescore_bias_ridge: float = 0.1
    rescore_score_ridge: float = 4.0
    rescore_class_ridge: float = 15.0
    # The coefficients without evidence: scores are kept, a box that overlaps a higher-scoring one is a duplicate, and
    # supporting candidates raise a score.
    rescore_prior: dict[str, float] = field(
        default_factory=lambda: {"score": 1.0, "crowding_50": -10.0, "shadow": -5.0, "support_70": 0.2}
    )
    rescore_localization_weight: float = 0.4
    rescore_class_min_count: int = 40
    rescore_max_classes: int = 24
    calibration_ridge: tuple[float, float] = (0.5, 4.0)  # intercept and slope

    # The verdict
    large_loss: float = 0.03  # of recall or precision, which the closing sentence then states
    large_class_loss: float = 0.1
    harmful_f1_loss: float = 0.05
    harm_deviations: float = 3.0
    harm_min_count: int = 10  # the bootstrap underestimates the noise of fewer ground-truth boxes
    max_training_fraction: float = 0.1
    min_background_images: int = 5  # for an objective whose only false positives are such images

    # `check` with labels: the false-alarm rate of each family of tests
    check_constraint_rate: float = 0.1  # a recipe has a margin over its targets, so the actual rate is far lower
    check_min_groups: int = 10  # with fewer, no test but that of a constraint could fail
    check_objective_rate: float = 0.0075
    check_class_rate: float = 0.0075
    check_collapse_rate: float = 0.035
    check_min_sample_size: int = 5  # below it, the normal approximation gives false alarms
    collapse_ratio: float = 0.5


STATISTICS = StatisticsConfig()
