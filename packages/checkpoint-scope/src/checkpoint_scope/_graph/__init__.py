"""Recipes, and running them again. Nothing in this folder knows about scopes, threads or autograd's hooks."""
