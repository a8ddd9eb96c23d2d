"""Reading a user's files and the named corpora, and dividing them into splits."""
