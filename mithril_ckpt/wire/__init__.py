"""How trainers and agents find each other, and what they say. No torch."""
