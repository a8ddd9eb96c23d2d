"""The body of any model: loading, naming its parts, freezing and transplanting."""
