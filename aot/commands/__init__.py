"""One file a command, each with `add_arguments(parser)` and `run(arguments) -> exit status`.

They import the compiler only when they run, since torch takes seconds to load.
"""
