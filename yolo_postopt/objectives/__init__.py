"""What a study optimizes: objectives, constraints, and the confidence thresholds that they determine."""
