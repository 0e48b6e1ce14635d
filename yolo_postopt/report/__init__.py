"""Formatting typed results for the console, as files and as a page. No metric is computed here."""
