"""What the learners of logs share, in `learner.py`; and the one that fits a critic."""
