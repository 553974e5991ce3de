import os

# TF-Agents needs this before TensorFlow is imported, and pytest runs all tests in one process.
os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
