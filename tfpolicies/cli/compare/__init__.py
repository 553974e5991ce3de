"""`tfpolicies compare`: `results.py` reads and groups the runs, and `report.py` shows them."""
