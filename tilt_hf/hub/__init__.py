"""This package writes model and dataset cards, exports data, and uses the Hugging Face Hub."""
