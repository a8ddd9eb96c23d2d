"""Generates classification tasks about strings and numbers, such as deciding if a number is odd.

They are the non-linguistic tasks (NILM) of Madasu and Srivastava (2022).
"""
