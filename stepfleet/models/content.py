"""Assistant content, made fit to store and to send back."""

NO_CONTENT = b'[{"type":"text","text":"(no reply)"}]'
"""Stands for a reply that had nothing in it: the API refuses a history that holds an empty message."""
