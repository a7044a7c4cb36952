"""Time the ops beside eager, torch.compile and a plain copy."""


def add_arguments(parser):
    pass


def run(arguments):
    pass
