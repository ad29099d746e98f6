"""``torch-api wheel``: predicts on which torch releases a compiled wheel loads.

`elf` reads one shared library, and `contents` reads a whole wheel. `exports` is the database of the symbols and
libraries that each release provides. `linking` simulates the dynamic loader against that database, `requirement`
compares the result with the wheel's metadata, and `report` prints both. No other command imports the ELF reader.
"""
