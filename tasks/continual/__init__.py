"""One agent that learns several games in turn."""
