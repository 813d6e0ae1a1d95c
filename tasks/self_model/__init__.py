"""The self-model JEPA of Jiang & Luo (2024)."""
