import torch


def scale(x, gain, shift=None):
    """Each row times gain, plus shift."""
    return x * gain + (0 if shift is None else shift)


def accumulate(total, step, times, negate=False, part="even", offset=0):
    start = ("even", "odd").index(part)
    total[:, start::2] += (-step if negate else step)[:, start::2] * times + offset


@torch.library.custom_op("sample::advance", mutates_args=())
def advanced(x: torch.Tensor, by: float, times: int, back: bool) -> torch.Tensor:
    return x + (-by if back else by) * times


advanced.register_fake(lambda x, *_: torch.empty_like(x))


def advance(x, by, times, back):
    return advanced(x, by, times, back)
