"""Single-agent reinforcement learning: Table 3 of the MAPS paper."""
