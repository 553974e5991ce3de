"""Policies. Import them from `tfpolicies` itself."""
