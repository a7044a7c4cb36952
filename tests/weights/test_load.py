"""`[tool.aot.weights]` and `load`."""

import gc
import json
import os
import random
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn

from aot.errors import AuthorError
from tests.harness import build, op

FLOATS = [
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.half,
    torch.bfloat16,
    torch.float,
    torch.double,
]
PATTERNS = 1 << 16
TOKENS = torch.tensor([3, 1])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8)
        self.norm = nn.BatchNorm1d(32)
        self.first, self.second = nn.Linear(8, 32), nn.Linear(32, 8)
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.table.weight
        self.unused = nn.Linear(3, 3)
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("fixed", torch.arange(8.0), persistent=False)
        self.register_buffer("größe 😀", torch.randn(()))
        self.norm.running_var.uniform_(0.5, 2)
        self.eval()

    def mix(self, x):
        return self.second(self.norm(self.first(x)).relu())

    def encode(self, tokens):
        mixed = self.mix(self.table(tokens))[:, self.order] + self.fixed
        return mixed * getattr(self, "größe 😀")

    def score(self, x):
        return self.head(x)


def network(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return Network()


def state(module):
    return {name: x.clone() for name, x in module.state_dict().items()}


@pytest.fixture(scope="module")
def built():
    own = network(0)
    ops = {
        "encode": op(own.encode, {"tokens": "int64[N]"}, samples={"tokens": [0, 20]}),
        "score": op(own.score, {"x": "float32[N, 8]"}, backward=True, style="numpy"),
    }
    return build(ops, weights=own, embed=False, verify=True, name="loadable")


@pytest.fixture(scope="module")
def package(built):
    return built.module


def assert_encodes_as(model, module):
    torch.testing.assert_close(model.encode(TOKENS), module.encode(TOKENS).detach())


def test_without_embedding_the_package_holds_no_weights_and_names_load(built, package):
    assert built.library.with_suffix(".weights").stat().st_size <= 128
    with pytest.raises(RuntimeError, match=r"encode: .*`load`"):
        package.encode(TOKENS)


def test_a_file_a_folder_shards_and_arrays(package, tmp_path):
    other = network(1)
    tensors = {f"bert.{name}": x for name, x in state(other).items()} | {"extra": torch.ones(3)}
    (tmp_path / "one").mkdir()
    save_file(tensors, tmp_path / "one" / "any.safetensors", {"format": "pt"})
    shards = {name: f"part-{at % 3}.safetensors" for at, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({k: x for k, x in tensors.items() if shards[k] == shard}, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 1.5e3}, "weight_map": shards}))
    strided = {name: np.asfortranarray(x).reshape(x.shape) for name, x in tensors.items()}
    for source in (tmp_path / "one" / "any.safetensors", str(tmp_path / "one"), tmp_path, index):
        assert_encodes_as(package.load(source, prefix="bert."), other)
    for source in (tensors, strided):
        assert_encodes_as(package.load(source, "bert."), other)
    with pytest.raises(ValueError, match=r"lacks .* and \d+ more.*`prefix`"):
        package.load(tmp_path)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"part-1\.safetensors"):
        package.load(tmp_path, "bert.")
    index.write_text(json.dumps({"weight_map": {"order": "../x.safetensors"}}))
    with pytest.raises(ValueError, match="another folder"):
        package.load(tmp_path)


@pytest.mark.parametrize("absent", ["head.weight", "table.weight"])
def test_either_name_of_tied_weights_will_do(package, tmp_path, absent):
    other = network(2)
    tensors = {name: x for name, x in state(other).items() if not name.startswith((absent, "unu"))}
    save_file(tensors, tmp_path / "model.safetensors")
    x = torch.randn(3, 8)
    for model in map(package.load, (tmp_path, tensors)):
        assert_encodes_as(model, other)
        torch.testing.assert_close(model.score(x), other.score(x).detach())


def test_gradients_and_numpy_style_use_the_loaded_weights(package):
    other = network(3)
    model, x = package.load(other.state_dict(keep_vars=True)), torch.randn(3, 8, requires_grad=True)
    found, wanted = (torch.autograd.grad(f.score(x).sum(), x) for f in (model, other))
    torch.testing.assert_close(found, wanted)
    np.testing.assert_allclose(model.score(x.tolist()), other.score(x).detach(), atol=1e-5)


def test_sets_work_side_by_side_and_outlive_their_sources(package, tmp_path):
    modules, functions = [network(seed) for seed in range(4)], []
    for at, module in enumerate(modules):
        (file := tmp_path / "rewritten.safetensors").write_bytes(save(tensors := state(module)))
        functions.append(package.load(file if at % 2 else tensors).encode)
        tensors["first.weight"].zero_()
    file.write_bytes(b"")
    gc.collect()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda at: functions[at % 4](TOKENS), range(64)))
    for at, result in enumerate(results):
        torch.testing.assert_close(result, modules[at % 4].encode(TOKENS).detach())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "lacks first.bias$"),
        (torch.ones(33), r"first.bias has the shape \(33,\), but must have the shape \(32,\)"),
        (torch.ones(32, 1), r"first.bias has the shape \(32, 1\)"),
        (torch.ones(32, dtype=torch.int32), "first.bias is int32, but must be of a float dtype"),
        (torch.ones(32, dtype=torch.complex64), "first.bias is .*, but must be of a float dtype"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(package, tmp_path, value, message):
    tensors = state(network(0)) | {"first.bias": value}
    tensors = {name: x for name, x in tensors.items() if x is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    for source in (tmp_path, tensors):
        with pytest.raises(ValueError, match=message):
            package.load(source)


def with_header(data, change):
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    change(header["first.bias"])
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[8 + length :]


def damaged_files(data):
    yield from (data[:size] for size in (0, 5, 8, 40, len(data) // 2, len(data) - 1))
    yield from (data + b"x", b"PK\3\4" + data, b"GGUF" + data, b"\xff" * 8 + data[8:])
    yield struct.pack("<Q", 10**5) + b'{"__metadata__":'.ljust(10**5, b"[")
    for offsets in ([0, 2**63], [-128, 0], [128, 0], [0, 4], [0], [0.0, 128.0], "x", [2**61] * 2):
        yield with_header(data, lambda entry, x=offsets: entry.update(data_offsets=x))
    for shape in ([2**61, 2**61], [1] * 40, [-32]):
        yield with_header(data, lambda entry, x=shape: entry.update(shape=x))
    yield with_header(data, lambda entry: entry.update(dtype="F64"))
    yield with_header(data, lambda entry: entry.pop("dtype"))


def test_a_damaged_or_foreign_file_is_refused(package, tmp_path):
    data, file = save(state(network(0))), tmp_path / "bad.safetensors"
    file.write_bytes(with_header(data, lambda entry: None))  # with its names in escapes
    assert_encodes_as(package.load(file), network(0))
    for damaged in damaged_files(data):
        file.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"bad\.safetensors|first\.bias"):
            package.load(file)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="no file"):
        package.load(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError):
        package.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="a path or a dict"):
        package.load(network(0))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC's AddressSanitizer")
def test_from_c_and_with_headers_spoiled_at_random(tmp_path):
    own, flags = network(0), ("-fsanitize=address",)
    ops = {"encode": op(own.encode, {"tokens": "int64[N]"})}
    settings = {"compiler": "g++", "flags": (*flags, "-O0"), "python": False, "name": "loadable"}
    built = build(ops, weights=own, embed=False, **settings)
    source, program = Path(__file__).with_name("caller.c"), tmp_path / "caller"
    link = [built.library, f"-Wl,-rpath,{built.library.parent}", "-o", program]
    subprocess.run(["gcc", *flags, f"-I{built.include_dir}", source, *link], check=True)
    data, draw = save(state(network(1))), random.Random(0)
    files = [data, *damaged_files(data)]
    refused = len(files) - 1
    for _ in range(300):
        spoiled = bytearray(data)
        for _ in range(draw.randint(1, 3)):
            spoiled[draw.randrange(8 + data[0] + 256 * data[1])] = draw.choice(b'{}[]",:\\u09\0')
        files.append(spoiled)
    for at, contents in enumerate(files):
        (tmp_path / str(at)).write_bytes(contents)
    command = [program, *map(str, range(len(files)))]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    first, *others = done.stdout.split()
    assert float(first) == pytest.approx(network(1).encode(TOKENS)[1, 7].item(), rel=1e-5)
    assert others[:refused] == ["refused"] * refused


def test_arrays_through_the_c_abi_and_the_first_release_s_call(package):
    ffi, lib, tensor = package.runtime.ffi, package.runtime.lib, package.runtime.tensor
    tensors, handle = state(other := network(4)), ffi.new("aot_weights**")
    names = [ffi.new("char[]", name.encode()) for name in tensors]
    arrays = [tensor(x) for x in tensors.values()]
    assert not lib.loadable_load_arrays(len(names), names, [x[0] for x in arrays], ffi.NULL, handle)
    call, out = ffi.new("aot_call*", {"size": ffi.sizeof("aot_call")}), torch.empty(2, 8)
    call.weights = handle[0]
    assert not lib.loadable_encode(tensor(TOKENS), tensor(out), call)
    torch.testing.assert_close(out, other.encode(TOKENS).detach())
    call.size = ffi.offsetof("aot_call", "weights")
    assert lib.loadable_encode(tensor(TOKENS), tensor(out), call) == lib.AOT_RUNTIME_ERROR
    lib.loadable_free_weights(handle[0])


@pytest.fixture(scope="module")
def embedding():
    """Weights of every float dtype, and a large one that is only read in a derived form."""
    module = nn.Module()
    for at, dtype in enumerate(FLOATS):
        module.register_buffer(f"w{at}", torch.zeros(PATTERNS, dtype=dtype))
    module.register_buffer("large", torch.ones(2048, 4096))
    ops = {
        "values": op(lambda: tuple(getattr(module, f"w{at}").clone() for at in range(6)), {}),
        "doubled": op(lambda i: (module.large * 2)[i], {"i": "int64[N]"}),
        "tripled": op(lambda i: (module.large * 3)[i], {"i": "int64[N]"}),
    }
    return module, build(ops, weights=module).module


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_are_cast_as_torch_casts_them(embedding, tmp_path, dtype):
    module, package = embedding
    bits = torch.arange(PATTERNS).to(torch.int16 if dtype.itemsize > 1 else torch.int8)
    if dtype.itemsize > 2:
        tails = torch.tensor([0, 0x8000, 0x1000, 0x7FFF, 0x8001, 0x3000, 1]).repeat(PATTERNS)
        values = (bits.int() << 16 | tails[:PATTERNS].int()).view(torch.float).to(dtype)
    else:
        values = bits.view(dtype)
    tensors = {f"w{at}": values.clone() for at in range(6)} | {"large": module.large}
    save_file(tensors, tmp_path / "model.safetensors")
    for model in map(package.load, (tmp_path, tensors)):
        for found, target in zip(model.values(), FLOATS, strict=True):
            found = torch.from_numpy(found.view(f"i{found.itemsize}")).view(target).double()
            # Past its range, torch's releases differ on a dtype that has no infinity.
            kept = ~(values.double().abs() > 464) | (target is not torch.float8_e4m3fn)
            wanted = values.to(target).double()
            torch.testing.assert_close(found[kept], wanted[kept], rtol=0, atol=0, equal_nan=True)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_a_derived_copy_takes_the_place_of_its_weight(embedding, tmp_path):
    module, package = embedding
    file, size = tmp_path / "model.safetensors", module.large.nbytes
    save_file(state(module) | {"large": module.large * 5}, file)
    before = resident_bytes()
    model, stale = package.load(file), package.load(file)
    assert model.doubled(TOKENS).unique() == stale.doubled(TOKENS).unique() == 10
    assert resident_bytes() - before < 2.5 * size
    assert model.tripled(TOKENS).unique() == 15 and package.tripled(TOKENS).unique() == 3
    file.write_bytes(b"")
    with pytest.raises(RuntimeError, match=r"large again, but .* has changed"):
        stale.tripled(TOKENS)
    assert stale.doubled(TOKENS).unique() == 10
    del model, stale
    assert resident_bytes() - before < 1.5 * size


LAYER = nn.Linear(4, 1)
VIEW = LAYER.weight.T


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * LAYER.bias.item(), "weight bias into Python"),
        (lambda x: x * LAYER.weight.tolist()[0][0], "weight weight into Python"),
        (lambda x: x if LAYER.bias.sum() > 0 else -x, "value into Python"),
        (lambda x: x * torch.linalg.inv(LAYER.weight.view(2, 2)).sum(), "inv.* not supported"),
        (lambda x: x * torch.Tensor([LAYER.bias]), "weight bias into Python"),
        (lambda x: x * np.from_dlpack(LAYER.bias)[0], "weight bias into Python"),
        (lambda x: x * (LAYER.bias.data_ptr() > 0), "weight bias into Python"),
        (lambda x: x @ VIEW, "shares memory with the weight weight"),
    ],
)
def test_no_value_of_a_replaceable_weight_is_built_in(function, message):
    with pytest.raises(AuthorError, match=message):
        build({"f": op(function, {"x": "float32[4]"})}, weights=LAYER)


def test_the_text_of_a_replaceable_weight_shows_no_values():
    def function(x):
        for text in (str(LAYER.bias), repr(LAYER.bias), f"{LAYER.bias}"):
            assert text.endswith("<traced float32 tensor of shape [1]>")
        return x + 1

    assert not build({"f": op(function, {"x": "float32[4]"})}, weights=LAYER).failures


def test_a_weight_in_a_list_of_numbers_stays_replaceable():
    def function(x):
        return x * torch.tensor([LAYER.bias, 1, 2, 3])

    package = build({"f": op(function, {"x": "float32[4]"})}, weights=LAYER).module
    assert package.load({"bias": torch.tensor([7.0])}).f(torch.ones(4)).tolist() == [7, 1, 2, 3]
