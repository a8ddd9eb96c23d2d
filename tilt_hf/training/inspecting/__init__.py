"""`tilt-hf inspect`: what each attention head does."""
