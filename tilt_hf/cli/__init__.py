"""Arguments and printing. Heavy imports wait until a command needs them."""
