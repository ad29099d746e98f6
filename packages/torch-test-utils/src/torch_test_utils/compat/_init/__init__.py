"""``torch-compat init github``: generates a GitHub Actions workflow that tests each pair of torch and Python."""
