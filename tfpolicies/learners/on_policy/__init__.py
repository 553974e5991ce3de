"""PPO and TRPO, and in `learner.py` what they share."""
