"""`audit` and `describe`: measuring data, with no model."""
