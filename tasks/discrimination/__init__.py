"""Two-choice discrimination with confidence and reaction times."""
