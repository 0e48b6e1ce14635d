"""MLflow. The library itself is imported only when a store is accessed or a model is loaded."""
