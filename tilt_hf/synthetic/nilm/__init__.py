"""The NILM tasks of Madasu & Srivastava: classification that needs no language."""
