"""Resolves the names in the checked project to what they refer to.

- `meanings` defines the results: something that belongs to torch, to the project or to another package.
- `resolver` finds them, by following imports, aliases and base classes from one module to the next.
- `loaders` finds the variables that get torch from a function, and not from an ``import`` statement.
- `outline` answers questions about a module by text searches, so that the resolver parses fewer files.
- `dependence` tells whether an expression can depend on torch's version or features at all.
- `other_packages` guesses what the version helpers of other packages do, since their source is not read.
- `importers` searches the project for imports of a module, and `patches` for code that adds a name to torch.
"""
