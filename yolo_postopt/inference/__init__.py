"""From an image to detections: preprocessing, decoding, the compiled plan and the post-processor. NumPy only."""
