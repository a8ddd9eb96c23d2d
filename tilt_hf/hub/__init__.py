"""This package writes cards, exports data, and pushes to and pulls from the Hugging Face Hub."""
