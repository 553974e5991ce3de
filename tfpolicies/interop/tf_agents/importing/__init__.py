"""Rebuilds a policy of TF-Agents from the graph of its `action`. Only `live` needs TF-Agents."""
