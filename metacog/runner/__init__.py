"""Running a recipe: its manifest, its jobs, and the workers that train them."""
