"""Blindsight and artificial grammar learning: Table 2 of the MAPS paper."""
