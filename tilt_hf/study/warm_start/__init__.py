"""`tilt-hf warm-start`: whether a warm start pays on a user's own model and text."""
