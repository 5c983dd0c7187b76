"""Matches saved values to live objects, and says which bytes to read. It changes no live value."""
