"""Nested arguments and results: taking them apart, cutting them by rows, and joining them."""
