"""Defining tools and calling them."""
