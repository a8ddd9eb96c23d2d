"""What both kinds of run stand on: processes, hardware, the optimizer and saving."""
