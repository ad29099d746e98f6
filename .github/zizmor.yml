rules:
  unpinned-uses:
    config:
      policies:
        # GitHub's own actions go by tag. Anyone else's needs a hash that you have verified.
        actions/*: ref-pin
        "*": hash-pin
  # It asks for `uses: $/...`, which actionlint 1.7.12 rejects.
  self-repository:
    disable: true
