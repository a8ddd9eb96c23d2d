"""Generates the NILM tasks of Madasu and Srivastava (2022), which classify strings and numbers."""
