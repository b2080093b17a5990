"""Environments are what a model acts on in an episode: a shell, Python, and the user's own functions and classes."""
