"""Behavioural cloning. `learner.py` has the algorithm, and the other modules its parts."""
