"""Agents to copy. They ship with the package because `stepfleet demo` runs them."""
