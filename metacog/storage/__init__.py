"""Run directories: writing and reading their files, and migrating older formats."""
