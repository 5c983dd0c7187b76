"""Named random choices. Each depends on the seed and its name alone, so fixing one moves no other."""

import random


class Draws:
    """`fixed` sets choices by name. With `plain`, all others are their plainest."""

    def __init__(self, seed, fixed=(), *, plain=False):
        self.seed, self.fixed, self.plain = seed, dict(fixed), plain
        self.made = {}
        self.plainest = {}

    def one(self, name, options, plain=0.0):
        """One of `options`, whose first is the plainest and has an extra chance of `plain`."""
        options, chance = list(options), random.Random(f"{self.seed} {name}")
        choice = options[0] if self.plain or chance.random() < plain else chance.choice(options)
        if name in self.fixed:
            choice = next((one for one in options if str(one) == str(self.fixed[name])), choice)
        self.made[name], self.plainest[name] = choice, options[0]
        return choice

    def flag(self, name, chance):
        return self.one(name, (False, True), plain=1 - 2 * chance)

    def unusual(self):
        return {name: choice for name, choice in self.made.items() if choice != self.plainest[name]}

    def __str__(self):
        return " ".join([str(self.seed), *(f"{name}={choice}" for name, choice in self.unusual().items())])
