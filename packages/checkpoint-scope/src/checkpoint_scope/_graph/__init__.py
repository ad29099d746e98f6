"""Recipes, the recorded ops from which a dropped tensor is recomputed, and running them again.

Nothing in this folder knows about scopes, threads or autograd's hooks.
"""
