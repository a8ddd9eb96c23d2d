"""Cards, export, and pushing to and pulling from the Hugging Face Hub."""
