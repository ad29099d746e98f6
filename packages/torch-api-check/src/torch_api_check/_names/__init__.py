"""What each name in the project stands for. The rest of the checker resolves names through here.

- `meanings` defines the answers: something of torch's, of the project's or of another package's.
- `resolver` finds them, by following imports, aliases and base classes from one module to the next.
- `dependence` tells whether torch's version or features can go into an expression at all.
- `other_packages` holds all that the checker knows of the version helpers in packages whose source it does not see.
- `importers` and `patches` search the whole project: for who imports a module, and who adds a name to torch.
"""
