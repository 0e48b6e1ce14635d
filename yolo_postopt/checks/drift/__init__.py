"""The test of unlabeled images against the reference statistics of a recipe."""
