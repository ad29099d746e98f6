"""`nox -s release`: build the committed tree, check it, and publish the right bytes or nothing."""
