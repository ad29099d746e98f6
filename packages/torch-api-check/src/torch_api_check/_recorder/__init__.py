"""Lists the API of the installed torch, and of torchvision and torchaudio if they are installed beside it.

This folder runs in a child process, inside torch's own environment.
It needs only the standard library and imports nothing from the rest of the package, which need not be installed there.

The result is a *recording*: ``{namespace: {member: entry}}``. A namespace is a module (``torch.nn``) or a class
(``torch.nn.modules.linear:Linear``). An entry is a string whose first character gives the kind of member:

=========  =========================================================================================================
``mNAME``  A module. NAME is its namespace.
``cNAME``  A class. NAME is its namespace.
``oNAME``  An object whose attributes are listed in the namespace NAME, such as ``torch.backends.cuda.matmul``.
``fSIG``   A function. SIG lists its parameters (see `signatures`), and is ``?`` if they are not known.
``a``      An attribute that the class's constructor gives to each object.
``v``      Any other value.
``?``      A name that this process lacks, but that another build, platform or instance may have.
=========  =========================================================================================================

The entry of a deprecated member ends in a tab and the name of the replacement, if torch gives one.

Keys in angle brackets describe the namespace itself. ``<self>`` is always there, and is ``?`` if the members cannot be
listed: the import failed, or the namespace accepts any name. ``<bases>`` holds a class's ancestors in lookup order, and
``<call>`` its constructor. ``<alias>`` marks a second import name of the module that it names. ``<version>``
is ``v`` followed by a package's version. ``<set>`` lists the attributes that a module's code sets on
objects from outside their classes. `native` describes the namespaces of operators and of headers.
"""
