"""Finding the files or splits that a name stands for, and parsing them."""
