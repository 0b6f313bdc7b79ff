"""Recordings [C,L]: their layout, their gaps, and bringing them to a model's length."""

from collections.abc import Iterable

import numpy as np

from torchcaps.data.fitting import resampled
from torchcaps.data.remarks import remark
from torchcaps.errors import TorchcapsError


def as_signals(
    batch: np.ndarray, where: object, channels: int | None = None, last: bool | None = None
) -> np.ndarray:
    """View [N,L], [N,C,L] or [N,L,C] as [N,C,L]. `channels` is the number that is expected."""
    shape = batch.shape[1:]
    if len(shape) == 1:
        return batch[:, None]
    if len(shape) != 2:
        raise TorchcapsError(
            f"{where}: with --dims 1 a signal has shape (length) or (channels, length), but this "
            f"has shape {shape}"
        )
    if last is None and channels in shape:
        last = shape[0] != channels
    elif last is None and shape[0] > shape[1]:
        if shape[0] < 4 * shape[1] and shape[1] > 1:
            raise TorchcapsError(
                f"{where}: signals of shape {shape} could have their channels first or last; "
                "say which with channels_last"
            )
        last = True
    return batch.swapaxes(1, 2) if last else batch


def without_padding(signal: np.ndarray, where: object) -> np.ndarray:
    """A recording without the NaNs that pad its end. Any other gap is an error."""
    if signal.dtype.kind != "f" or np.isfinite(signal).all():
        return signal
    recorded = np.flatnonzero(~np.isnan(signal).all(axis=0))
    if not len(recorded):
        raise TorchcapsError(f"{where} has no samples: all its values are missing (NaN)")
    signal = signal[:, : recorded[-1] + 1]
    if len(gaps := np.argwhere(~np.isfinite(signal.T))):
        sample, channel = gaps[0]
        what = "a gap (NaN)" if np.isnan(signal[channel, sample]) else "an infinite value"
        place = f" of channel {channel + 1}" if len(signal) > 1 else ""
        raise TorchcapsError(
            f"{where} has {what} at sample {sample + 1:,}{place}; only its end may be missing"
        )
    return signal


def moments(signals: Iterable[np.ndarray]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation over all samples; 1 for a constant one's."""
    count, origin, sums = 0, None, np.float64(0)
    for signal in signals:
        if origin is None:  # sums from here keep their precision under a large offset
            origin = signal[:, :1].astype(np.float64)
        moved = signal - origin
        count, sums = count + signal.shape[1], sums + np.stack([moved, moved**2]).sum(axis=2)
    assert origin is not None
    first, second = np.divide(sums, count)
    deviation = np.sqrt((second - first**2).clip(0))
    deviation[deviation == 0] = 1
    return tuple((origin[:, 0] + first).tolist()), tuple(deviation.tolist())


def fit_signal(signal: np.ndarray, length: int, fit: str, where: object) -> np.ndarray:
    """A standardised recording at another length. Only `stretch` changes its sampling rate."""
    if fit == "stretch":
        return resampled(signal, 1, length)
    spare = signal.shape[1] - length
    if spare < 0:
        return np.pad(signal, ((0, 0), (0, -spare)))
    if spare and fit == "pad":
        remark(f"recordings of more than {length:,} samples are cut short", where)
    start = spare // 2 if fit == "crop" else 0
    return signal[:, start : start + length]
