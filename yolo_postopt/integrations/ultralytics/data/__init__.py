"""Images, videos and labeled splits, read through Ultralytics' loaders, and their capture."""
