"""The project being checked: its settings, files, modules and scopes."""
