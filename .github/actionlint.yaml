paths:
  .github/workflows/release.yml:
    ignore:
      # GitHub added the `queue` key in May 2026, and actionlint 1.7.12 does not know it yet.
      - unexpected key "queue" for "concurrency" section
