"""The assembler is not trusted: only a run shows what it made of the PTX."""

import types

import pytest
import torch

from aot.cuda.toolchain.compile import PTX, assemblers_for
from aot.cuda.tune.device import Device
from aot.driver.options import available_cpus
from tests.cuda import compositions, interpreter


@pytest.mark.gpu
def test_every_composition_is_right_by_every_assembler(tmp_path):
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    compositions.compile_into(tmp_path, architecture, available_cpus())
    counts = compositions.run_folder(tmp_path, Device(PTX))
    assert len(counts) == 1 + len(assemblers_for(architecture))
    assert not any("wrong" in count for count in counts.values())
    assert sum("right" in count for count in counts.values()) >= 2


def test_a_folder_is_judged_rightly_with_no_gpu(tmp_path):
    def start(launch, grid, values):
        interpreter.start(launch, grid, values)
        if "driver" in launch.source.functions:
            values[1][0, -1] += 1

    names = ("abs", "max")
    compositions.compile_into(tmp_path, "sm_90", dtypes=["int16"], triples=names, pairs=names)
    device = types.SimpleNamespace(load=lambda source, kernel: None, start=start)
    counts = compositions.run_folder(tmp_path, device, "cpu")
    assert counts.pop("the driver")["wrong"] == len(list(tmp_path.iterdir()))
    assert counts and all(count == {"right": 17} for count in counts.values())
