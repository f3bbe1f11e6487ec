"""Models. Import each from its own module, so that a scripted run never loads the provider's SDK."""
