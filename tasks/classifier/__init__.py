"""Metacognition for any classifier."""
