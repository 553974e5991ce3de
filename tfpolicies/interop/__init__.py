"""Adapters to other libraries. `tf_agents` needs TF-Agents; `sb3` reads files without PyTorch."""
