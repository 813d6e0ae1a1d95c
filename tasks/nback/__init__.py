"""The n-back task, solved from episodic memory (Beukers, Norman & Cohen, 2019)."""
