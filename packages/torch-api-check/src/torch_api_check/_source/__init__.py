"""The project being checked: its settings, files, scopes and uses of torch."""
