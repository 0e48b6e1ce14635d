"""What the report shows beyond `results.json`. All of it is computed here, and the report only formats it."""
