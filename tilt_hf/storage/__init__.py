"""Files that survive a kill, and the digests that vouch for them."""
