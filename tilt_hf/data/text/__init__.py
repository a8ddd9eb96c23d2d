"""Turns stored text into sentences, word ids and subword ids."""
