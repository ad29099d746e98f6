"""Working out the edits that repair a finding, and making them in a file's content.

The syntax tree decides what changes. An edit only deletes text or puts in a few words, so that everything around it
stays as its author wrote it.
"""
