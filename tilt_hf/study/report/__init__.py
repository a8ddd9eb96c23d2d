"""A study's report: its content as blocks, and the blocks in each format."""
