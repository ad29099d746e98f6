rules:
  unpinned-uses:
    config:
      policies:
        # GitHub's own actions may be pinned by tag. Any other action must be pinned by a hash that you have verified.
        actions/*: ref-pin
        "*": hash-pin
  # This audit asks for the syntax `uses: $/...`, which actionlint 1.7.12 rejects.
  self-repository:
    disable: true
