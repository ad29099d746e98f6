"""Computes the edits that repair a finding, and applies them to a file's content.

The syntax tree decides what changes. An edit only deletes text or inserts a few words, so that the surrounding code
keeps its formatting.
"""
