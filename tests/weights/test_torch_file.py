import os
import pickle
import zipfile

import numpy as np
import pytest

from latentvla_jax.utils.errors import InputError
from latentvla_jax.weights.torch_file import TorchCheckpoint

torch = pytest.importorskip("torch")


def read_tensors(path):
    checkpoint = TorchCheckpoint(path)
    return {name: checkpoint.read_tensor(name) for name in checkpoint.shapes}


def rewrite_archive(source, target, transform=lambda name, content: content, compression=zipfile.ZIP_STORED):
    """Copies the archive `source` to `target`, applying `transform` to each record and recomputing checksums."""
    with zipfile.ZipFile(source) as source_archive, zipfile.ZipFile(target, "w", compression) as target_archive:
        for name in source_archive.namelist():
            target_archive.writestr(name, transform(name, source_archive.read(name)))
    return target


@pytest.fixture
def checkpoint_path(tmp_path):
    torch.save({"a": torch.arange(12.0).reshape(3, 4), "b": torch.ones(2)}, tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize("wrap_state", [lambda state: state, lambda state: {"epoch": 3, "state_dict": state}])
def test_torch_checkpoint_reads_tensors_saved_by_torch(tmp_path, wrap_state):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    state = torch.nn.Conv2d(3, 4, 3).state_dict()
    state.update(
        strided=base[1, 1:, ::2],
        permuted=base.permute(3, 1, 0, 2),
        channels_last=base.to(memory_format=torch.channels_last),
        repeated=torch.ones(1).expand(4),
        scalar=torch.tensor(7),
        empty=torch.zeros(0, 3),
        parameter=torch.nn.Parameter(base),
        **{name: base.to(getattr(torch, name)) for name in ("float64", "float16", "bfloat16", "int8", "uint8", "bool")},
    )
    torch.save(wrap_state(state), tmp_path / "model.ckpt")
    tensors = read_tensors(tmp_path / "model.ckpt")
    assert tensors.keys() == state.keys()
    for name, tensor in state.items():
        assert f"torch.{tensors[name].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(tensors[name].astype(float), tensor.detach().double().numpy(), strict=True)


def test_torch_checkpoint_executes_no_pickled_code(tmp_path):
    class MkdirOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a": torch.ones(1), "b": MkdirOnUnpickle()}, tmp_path / "model.ckpt")
    with pytest.raises(InputError, match=r"model.ckpt: The pickle names \w+.mkdir"):
        TorchCheckpoint(tmp_path / "model.ckpt")
    assert not (tmp_path / "ran").exists()


def test_fingerprint_depends_on_weights_and_not_file_name(checkpoint_path, tmp_path):
    state = torch.load(checkpoint_path)
    torch.save(state, tmp_path / "same.pt")
    state["b"] += 1
    torch.save(state, tmp_path / "other.pt")
    first, same, other = (
        TorchCheckpoint(tmp_path / name).fingerprint for name in ("model.ckpt", "same.pt", "other.pt")
    )
    assert first == same != other


def test_torch_checkpoint_reports_corrupt_file(checkpoint_path, tmp_path):
    corrupt_path = tmp_path / "corrupt.ckpt"

    def replace_record(record, new_content):
        rewrite_archive(
            checkpoint_path, corrupt_path, lambda name, content: new_content if name.endswith(record) else content
        )

    cases = [
        ("incomplete", lambda: corrupt_path.write_bytes(checkpoint_path.read_bytes()[:-100])),
        ("PyTorch 1.6", lambda: torch.save({"a": torch.ones(1)}, corrupt_path, _use_new_zipfile_serialization=False)),
        (
            "Bad CRC",
            lambda: corrupt_path.write_bytes(checkpoint_path.read_bytes().replace(np.float32(11).tobytes(), b"\0" * 4)),
        ),
        ("Tensor a exceeds the bounds of its storage", lambda: replace_record("data/0", b"\0" * 44)),
        ("big-endian", lambda: replace_record("byteorder", b"big")),
        ("must contain a state dict", lambda: replace_record("data.pkl", pickle.dumps([1]))),
        ("declares 2,147,483,647 bytes", lambda: replace_record("data.pkl", b"\x80\x04B\xff\xff\xff\x7f.")),
        ("memo index", lambda: replace_record("data.pkl", b"\x80\x04Nr\xff\xff\xff\x0f.")),
        ("more than 1,048,576 opcodes", lambda: replace_record("data.pkl", b"\x8f" * 2**21 + b".")),
        ("but its storage has 1", lambda: torch.save({"a": torch.ones(1).expand(2**40)}, corrupt_path)),
        ("compressed", lambda: rewrite_archive(checkpoint_path, corrupt_path, compression=zipfile.ZIP_DEFLATED)),
    ]
    for message, write_corrupt_file in cases:
        write_corrupt_file()
        with pytest.raises(InputError, match=f"corrupt.ckpt: .*{message}"):
            read_tensors(corrupt_path)


def test_torch_checkpoint_returns_tensors_or_input_error_under_fuzzing(checkpoint_path, tmp_path):
    rng, corrupt_path, rejected_count = np.random.default_rng(0), tmp_path / "corrupt.ckpt", 0

    def mutate_byte(content):
        mutated = bytearray(content)
        mutated[rng.integers(len(mutated))] = rng.integers(256)
        return bytes(mutated)

    for trial in range(1000):
        if trial % 2:
            corrupt_path.write_bytes(mutate_byte(checkpoint_path.read_bytes()))
        else:
            rewrite_archive(
                checkpoint_path,
                corrupt_path,
                lambda name, content: mutate_byte(content) if name.endswith("data.pkl") else content,
            )
        try:
            [tensor.tobytes() for tensor in read_tensors(corrupt_path).values()]
        except InputError:
            rejected_count += 1
    assert 300 < rejected_count < 1000
