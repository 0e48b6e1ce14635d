"""The study: a cross-validated search for the best recipe on a capture, and what can be concluded from it."""
