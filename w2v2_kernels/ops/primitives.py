"""Device functions that several kernels share."""

import triton
import triton.language as tl

from .dropout import ODD

_ODD = tl.constexpr(ODD)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def gelu(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """GELU of float32 `x`, as exact as a result in `dtype` can show."""
    half = 0.5 * x
    return half + half * _erf_of_gelu(x, dtype)


@triton.jit
def gelu_slope(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The derivative of `gelu`: the normal distribution's integral, plus x times its density."""
    return 0.5 + 0.5 * _erf_of_gelu(x, dtype) + x * 0.3989422804014327 * tl.exp2(x * x * -0.7213475204444817)


@triton.jit
def _erf_of_gelu(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """erf(x / sqrt 2)"""
    if dtype == tl.float32:
        return tl.erf(x * 0.7071067811865476)
    elif dtype == tl.bfloat16:
        # The polynomials are minimax fits of its atanh. This one keeps GELU within 3e-4.
        return _tanh(x * (0.80015708 + x * x * 0.034700893))
    else:
        # Within 3e-5. The clamp keeps the quintic from turning back where tanh has long saturated.
        square = tl.minimum(x * x, 36.0)
        return _tanh(x * (0.79750788 + square * (0.037005651 - square * 0.00035151753)))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        return 2 * tl.sigmoid(2 * x) - 1
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b` on the tensor cores."""
    if PRECISION == "tf32":
        a, b = _round_to_tf32(a), _round_to_tf32(b)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The tensor cores drop the low 13 bits, which gives several times the error of cuBLAS, where they are rounded."""
    if _INTERPRETED:
        return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    else:
        return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def keeps(rows: tl.tensor, columns: tl.tensor, seed: tl.tensor, site: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """`Dropout.keeps`. Rows and columns are hashed before they broadcast, which leaves six instructions a value."""
    row_keys = _mix(_mix(tl.load(seed) + site) + rows.to(tl.int32))
    bits = (row_keys ^ _mix(tl.load(seed + 1) + columns.to(tl.int32))) * _ODD[2]
    return (bits ^ bits >> 15) * _ODD[0] >= threshold


@triton.jit
def drop(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    seed: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
) -> tl.tensor:
    """Dropout of `x`, unless `seed` is None. It multiplies, as PyTorch's does, so that an overflow is never dropped."""
    if seed is not None:
        x *= tl.where(keeps(rows, columns, seed, site, threshold), gain, 0.0)
    return x


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16) & 0xFFFF) * _ODD[0]
    bits = (bits ^ (bits >> 15) & 0x1FFFF) * _ODD[1]
    return bits ^ (bits >> 16) & 0xFFFF


@triton.jit
def locate(slot: tl.tensor, offsets: tl.tensor, clips: tl.tensor, GAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The clip that `slot` falls in, and the frame within it, when `GAP` spare slots follow every clip."""
    clip = slot * 0
    span = clips
    while span > 1:
        middle = clip + span // 2
        clip = tl.where(tl.load(offsets + middle) + middle * GAP <= slot, middle, clip)
        span -= span // 2
    return clip, slot - tl.load(offsets + clip) - clip * GAP
