"""``torch-api wheel``: on which torch releases a compiled wheel loads. Only that command loads the ELF reader.

`elf` reads one shared library and `contents` a whole wheel. `exports` is the database of what each release provides.
`linking` does the dynamic loader's look-ups against it, `requirement` compares the result with the wheel's metadata,
and `report` prints both.
"""
