"""What an agent decides, without I/O or clocks, so that a seeded simulation can test it."""
