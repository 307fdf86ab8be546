"""The 1-bit codec, Q(x) = ±mean|x| over each block, and the rounding that all ranks do alike.

Values are [blocks, 128]. `real` is [blocks]: how many leading elements of each block are not padding. A message is
[blocks, 18] bytes: bit k of byte j is set where element 16k + j is positive, and the last two bytes are the scale as
a little-endian bfloat16. Roundings are written on integers, because a compiler is free to drop a cast.
"""

import torch
from torch import Tensor

BLOCK = 128
SIGN_BYTES = BLOCK // 8
MESSAGE_BYTES = SIGN_BYTES + 2
PACKED_BYTES = MESSAGE_BYTES / BLOCK  # an element


def without_padding(x: Tensor, real: Tensor) -> Tensor:
    return torch.where(torch.arange(BLOCK, dtype=torch.int32, device=x.device) < real[:, None], x, 0.0)


def _bit_places(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.int32, device=device)[:, None]


def pack(positive: Tensor, scale: Tensor) -> Tensor:
    bits = positive.view(-1, 8, SIGN_BYTES).to(torch.int32) << _bit_places(positive.device)
    # Any NaN travels as infinity: rounding a NaN's bits can carry them over into a zero.
    rounded = (torch.where(scale.isnan(), torch.inf, scale).view(torch.int32)[:, None] + 0x8000) >> 16
    parts = (bits.sum(1, dtype=torch.int32), rounded & 0xFF, rounded >> 8)
    return torch.cat([part.to(torch.uint8) for part in parts], dim=1)


def scale_of(message: Tensor) -> Tensor:
    low, high = message[:, SIGN_BYTES].to(torch.int32), message[:, SIGN_BYTES + 1].to(torch.int32)
    return ((high << 24) | (low << 16)).view(torch.float32)


def encode(x: Tensor, real: Tensor) -> Tensor:
    """Returns the message for `x`, whose padding must be zero."""
    x = x.float()
    return pack(x > 0, (x.abs() * (1 / BLOCK)).sum(1) * (BLOCK / real))


def encode_by_halving(x: Tensor) -> Tensor:
    """Returns a message whose scale is half of each block's largest magnitude. What it leaves of `x` is then at most
    half as large, so ten such messages carry `x` to within a thousandth, outliers too. `encode` would leave less on
    average, but hardly shrinks an outlier."""
    return pack(x > 0, x.float().abs().amax(1) / 2)


def decode_sum(messages: list[Tensor], real: Tensor) -> Tensor:
    """Returns the sum of the messages' values, in float32 and in the order given."""
    total = None
    for message in messages:
        # The compiler's CPU code loads floats several times faster than integers, and a `cat` makes it store them.
        widened = torch.cat([half.float() for half in message[:, :SIGN_BYTES].chunk(2, dim=1)], dim=1)
        bits = (widened[:, None].int() >> _bit_places(real.device)) & 1  # [blocks, 8, 16]
        value = (2 * bits - 1) * scale_of(message)[:, None, None]
        total = value if total is None else total + value
    assert total is not None
    return without_padding(total.view(-1, BLOCK), real)


def squared_norm(x: Tensor) -> Tensor:
    """Sums in float32 within a block, for speed, and in float64 across blocks. Values past 10¹⁸ give infinity."""
    return x.float().square().sum(1).sum(dtype=torch.float64)


def _mix(x: Tensor) -> Tensor:
    """A 32-bit hash, held in int64 so that no product overflows."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x5BD1E995):
        x = ((x ^ (x >> 15)) * multiplier + 0x9E3779B9) & 0xFFFFFFFF
    return x ^ (x >> 16)


def block_keys(seed: Tensor, count: int) -> Tensor:
    """Returns 16 random bits for each block of the model, from `seed` (the step) and the block's index alone."""
    return (_mix(_mix(seed.long()) ^ torch.arange(count, device=seed.device)) & 0xFFFF).to(torch.int32)


def noise(keys: Tensor) -> Tensor:
    """Returns [blocks, 128] integers, each uniform below 2¹⁶: the block's key, advanced by golden-ratio strides."""
    return (keys[:, None] + 40503 * torch.arange(BLOCK, dtype=torch.int32, device=keys.device)) & 0xFFFF


def store_rounded(target: Tensor, exact: Tensor, keys: Tensor) -> None:
    """Writes `exact` to `target`. A bfloat16 target is rounded stochastically, or large weights would stick."""
    if target.dtype == torch.bfloat16:
        exact = ((exact.view(torch.int32) + noise(keys)) & -0x10000).view(torch.float32)
    target.copy_(exact)
