"""Where a study's capture comes from: a model with its data, or files of any detector's results."""
