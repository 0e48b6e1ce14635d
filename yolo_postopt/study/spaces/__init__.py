"""What a study can try: the search spaces of steps and of views."""
