paths:
  .github/workflows/release.yml:
    ignore:
      # GitHub has this key since May 2026, and actionlint 1.7.12 does not know it.
      - unexpected key "queue" for "concurrency" section
