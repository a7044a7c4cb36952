"""Random numbers: each draw is a function of a seed, its number and an element's place."""
