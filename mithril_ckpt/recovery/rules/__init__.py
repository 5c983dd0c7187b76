"""What a replica group decides, without I/O or clocks, so that a seeded simulation can test it."""
