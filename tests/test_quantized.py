"""Each quantized type on each set of kernels, against the gguf package."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf_files import GRIDS, QUANTIZED, Type, random_blocks

from drafttree.backends.native import NativeOps, decode
from drafttree.formats.tensors import StoredTensor

# The bytes of a block that hold its levels, where its name does not tell.
LEVELS = {
    "q2_k": (16, 80),
    "q3_k": (0, 96),
    "q6_k": (0, 192),
    "iq4_xs": (8, None),
    "mxfp4": (1, None),
    "nvfp4": (4, None),
}
LEVELS |= dict.fromkeys(("iq4_nl", *GRIDS), (2, None)) | {"iq1_m": (0, 48)}


@pytest.fixture
def stored(tmp_path):
    def store(data, dtype):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_bytes(data.tobytes())
        values = gguf.quants.dequantize(data, Type[dtype.upper()])
        return StoredTensor(path, 0, data.nbytes, dtype, values.shape), values

    return store


def values_of(ops, weight, outputs):
    return ops.to_numpy(ops.embed(weight, range(outputs)))


def product(ops, x, weight):
    return ops.to_numpy(ops.linear(ops.from_numpy(np.ascontiguousarray(x, np.float32)), weight))


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_values_are_unchanged_and_memory_is_near_the_files(ops, stored, dtype):
    tensor, values = stored(random_blocks(dtype, 91, 768), dtype)
    weight, ids = ops.weight(tensor, None), np.array([90, 0, 17, 17, 45], np.int32)
    assert np.array_equal(decode(tensor), values)
    assert np.array_equal(values_of(ops, weight, 91), values)
    assert np.array_equal(values_of(ops, ops.subset(weight, ids), 5), values[ids])
    large, _ = stored(random_blocks(dtype, 512, 512), dtype)
    held = ops.weight(large, None).bytes
    assert held == pytest.approx(ops.weight_bytes(large, None), rel=0.01)
    # A grid type is expanded to four bits and its scales. MXFP4's scale takes two bytes.
    assert held < (4.6 / 8 * large.count if dtype in GRIDS else (1.07 if dtype == "mxfp4" else 1.05) * large.size_bytes)


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_every_weight_is_multiplied_as_it_is_decoded(ops, stored, dtype):
    """One-hot rows are encoded without loss, so each product is one weight."""
    tensor, values = stored(random_blocks(dtype, 37, 512), dtype)
    np.testing.assert_allclose(product(ops, np.eye(512), ops.weight(tensor, None)), values.T, atol=1e-6)


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_products_are_close_and_ignore_other_rows(ops, stored, dtype):
    tensor, values = stored(random_blocks(dtype, 70, 512), dtype)
    weight, x = ops.weight(tensor, None), np.random.default_rng(0).standard_normal((19, 512))
    found, expected = product(ops, x, weight), x @ values.T
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
    assert all(np.array_equal(product(ops, x[-rows:], weight), found[-rows:]) for rows in range(1, 9))


@pytest.mark.parametrize("dtype", QUANTIZED)
def test_extreme_levels_do_not_overflow(ops, stored, dtype):
    data = random_blocks(dtype, 5, 256)
    blocks = data.reshape(5, -1, gguf.GGML_QUANT_SIZES[Type[dtype.upper()]][1])
    blocks[:, :, slice(*LEVELS.get(dtype) or ({"0": 2, "1": 4, "k": 16}[dtype[-1]], None))] = np.array(
        [0x00, 0xFF, 0x7F, 0x80, 0x77]
    )[:, None, None]
    tensor, values = stored(data, dtype)
    patterns = [[1], [-1], [1, -1], [1, 0], [1, 1, 0, 0], [1] + [0] * 7, [0.51, 0.51, 0, 0, 1, 0, 0, 0], [0]]
    x = np.array([np.resize(pattern, 256) for pattern in patterns])
    error = np.abs(product(ops, x, ops.weight(tensor, None)) - x @ values.T)
    assert (error <= 0.02 * np.abs(x) @ np.abs(values).T).all()


@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
def test_every_fp4_scale_is_exact(ops, stored, dtype):
    data = random_blocks(dtype, 256, 64)
    data[:, 0] = np.arange(256).clip(max=240)  # Above that, MXFP4's products overflow a float.
    tensor, values = stored(data, dtype)
    weight = ops.weight(tensor, None)
    assert np.array_equal(values_of(ops, weight, 256), values)
    np.testing.assert_allclose(product(ops, np.eye(64), weight), values.T, rtol=1e-6, atol=1e-40)


@pytest.mark.parametrize(("dtype", "format"), [("nvfp4", None), ("iq2_s", None), ("q8_0", "int4")])
def test_a_tensors_own_scale_multiplies_its_values(ops, stored, dtype, format):
    tensor, _ = stored(random_blocks(dtype, 40, 256), dtype)
    plain, scaled = (ops.weight(replace(tensor, factor=factor), format) for factor in (1.0, 0.25))
    x, ids = np.random.default_rng(0).standard_normal((3, 256)), np.array([7, 33], np.int32)
    assert np.array_equal(values_of(ops, scaled, 40), values_of(ops, plain, 40) / 4)
    assert np.array_equal(product(ops, x, ops.subset(scaled, ids)), product(ops, x, plain)[:, ids] / 4)


def test_the_forks_q6_0(ops, tmp_path):
    """The gguf package lacks this type. A block is a scale, 8 bytes of high bits and 16 of low ones."""
    random = np.random.default_rng(0)
    levels = random.integers(0, 64, (40, 3, 32), np.uint8)
    scales = random.uniform(-0.01, 0.01, (40, 3, 1)).astype(np.float16)
    levels[0], levels[1] = 0, 63
    high = sum(levels[..., start : start + 8] >> 4 << shift for start, shift in {0: 0, 16: 2, 8: 4, 24: 6}.items())
    data = np.concatenate([scales.view(np.uint8), high, levels[..., :16] & 15 | levels[..., 16:] << 4], -1)
    (tmp_path / "blocks").write_bytes(data.tobytes())
    weight = ops.weight(StoredTensor(tmp_path / "blocks", 0, data.nbytes, "q6_0", (40, 96)), None)
    values, x = (scales * (levels.astype(np.float32) - 32)).reshape(40, 96), np.vstack([np.eye(96), np.ones(96)])
    assert np.array_equal(values_of(ops, weight, 40), values)
    np.testing.assert_allclose(product(ops, x, weight), x @ values.T, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("format", "dtype", "ratio"), [("int8", "q8_0", 0.85), ("int4", "q4_0", 0.98)])
def test_our_rounding_loses_less_than_ggufs(ops, stored, format, dtype, ratio):
    """The measured ratios are 0.80 and 0.97: int4 gives up some squared error to protect large values."""
    values = np.random.default_rng(0).standard_t(6, (64, 512)).astype(np.float32) / 20
    values[0], values[1, :32], values[2] = 0, 1e-38, 3.0
    ours = values_of(ops, ops.weight(stored(values, "f32")[0], format), 64)
    with np.errstate(all="ignore"):
        theirs = stored(gguf.quants.quantize(values, Type[dtype.upper()]), dtype)[1]
    assert np.square(ours - values).sum() < ratio * np.square(theirs - values).sum()
    # With each error weighted by its value, int4's ratio is 0.81.
    assert np.square(values * (ours - values)).sum() < 0.85 * np.square(values * (theirs - values)).sum()


def test_a_tensor_is_requantized_only_to_shrink_it(stored):
    ops = NativeOps(1)
    for dtype, format, kept in [("q4_k", "int4", True), ("q6_k", "int8", True), ("q6_k", "int4", False)]:
        tensor, values = stored(random_blocks(dtype, 32, 256), dtype)
        found = values_of(ops, ops.weight(tensor, format), 32)
        assert np.array_equal(found, values) == kept
        assert np.linalg.norm(found - values) < 0.12 * np.linalg.norm(values)
