"""The training loop, and the directory that keeps a run's work. Nothing here needs TensorFlow."""
