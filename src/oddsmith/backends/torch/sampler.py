"""The sampler's primitives on the device. Only settings and results cross to the host.

Probabilities are summed as integers. The order of such a sum cannot change it, so a row's result does not depend on
how PyTorch splits the work, which varies with the number of rows.
"""

import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from oddsmith.backends.sampler import Draw, Edits, Summary
from oddsmith.base.arithmetic import ceil_div
from oddsmith.base.arrays import Floats, Indexes, Ints

# The best token's weight. A vocabulary of 2**22 such tokens still fits 63 bits.
_UNIT = 2.0**40
_KEPT_MASK_SETS = 8


class TorchSampler:
    def __init__(self) -> None:
        # A mask has a bit for every token, so one that step after step uses crosses only once.
        self._packed = functools.lru_cache(_KEPT_MASK_SETS)(_packed)

    def edited(self, rows: Sequence[Tensor], edits: Sequence[Edits]) -> Sequence[Tensor]:
        logits = torch.stack(list(rows))
        _add_biases_and_penalties(logits, edits)
        self._mask(logits, edits)
        _ban(logits, edits)
        return logits.unbind()

    def _mask(self, logits: Tensor, edits: Sequence[Edits]) -> None:
        if not (masks := {row: tuple(own.allowed) for row, own in enumerate(edits) if own.allowed}):
            return
        size, distinct = logits.shape[1], {own: place for place, own in enumerate(dict.fromkeys(masks.values()))}
        rows, places = _beside(logits, [list(masks), [distinct[own] for own in masks.values()]])
        packed = self._packed(tuple(distinct), size, logits.device)[places]
        bits = (packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, :size] == 0, -torch.inf)

    def summarize(self, rows: Sequence[Tensor], tokens: Sequence[int], k: int) -> Summary:
        logits = torch.stack(list(rows))
        own, peaks = logits.gather(1, _beside(logits, tokens)[:, None]), logits.amax(1, keepdim=True)
        gaps = logits - peaks
        weights = gaps.exp()
        moments = weights * gaps.clamp(min=-100)  # Not 0 * -inf.
        top_ids = _top_ids(logits, k)
        sums = torch.stack([(logits >= own).sum(1), _as_integers(weights).sum(1), _as_integers(moments).sum(1)], 1)

        integers = torch.cat([sums, top_ids], 1).cpu().numpy()
        floats = torch.cat([own, peaks, logits.gather(1, top_ids)], 1).cpu().numpy()
        totals = np.where(np.isfinite(floats[:, 1]), integers[:, 1], np.nan)
        log_totals = np.log(totals / _UNIT)
        return Summary(
            logits=floats[:, 0],
            ranks=integers[:, 0].astype(np.int32),
            peaks=floats[:, 1],
            log_totals=log_totals.astype(np.float32),
            entropies=(log_totals - integers[:, 2] / totals).astype(np.float32),
            top_ids=integers[:, 3:].astype(np.int32),
            top_logits=floats[:, 2:],
        )

    def draw(self, rows: Sequence[Tensor], draws: Sequence[Draw]) -> list[int]:
        logits = torch.stack(list(rows))
        peaks, tokens = logits.max(1)
        if sampled := [index for index, draw in enumerate(draws) if draw.temperature]:
            own = slice(None) if len(sampled) == len(draws) else _beside(logits, sampled)
            tokens[own] = _sample(logits[own], peaks[own], [(rows[index], draws[index]) for index in sampled])
        return torch.where(peaks.isfinite(), tokens, -1).tolist()

    def gather(self, rows: Sequence[Tensor], ids: Ints) -> Floats:
        logits = torch.stack(list(rows))
        return logits.gather(1, _beside(logits, ids).long()).cpu().numpy()

    def ranks(self, rows: Sequence[Tensor], logits: Floats) -> Ints:
        stacked = torch.stack(list(rows))
        counts = [(stacked >= column[:, None]).sum(1) for column in _beside(stacked, logits).T]
        return torch.stack(counts, 1).int().cpu().numpy()

    def survivors(self, row: Tensor) -> Ints:
        return (row > -torch.inf).nonzero()[:, 0].int().cpu().numpy()

    def to_host(self, rows: Sequence[Tensor]) -> Floats:
        return torch.stack(list(rows)).cpu().numpy()

    def overwrite(self, row: Tensor, values: Floats) -> None:
        row.copy_(torch.from_numpy(values))


def _beside(logits: Tensor, values: npt.ArrayLike) -> Tensor:
    return torch.tensor(np.asarray(values), device=logits.device)


def _as_integers(weights: Tensor) -> Tensor:
    return (weights * _UNIT).round_().long()


def _top_ids(logits: Tensor, k: int) -> Tensor:
    """`topk` leaves the order of equals open, so each key holds a logit's bits and then its id, reversed."""
    if not k:
        return logits.new_empty((len(logits), 0), dtype=torch.long)
    bits = (logits + 0.0).view(torch.int32)  # The addition turns -0 into 0.
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    keys = (ordered << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(k).indices


def _sample(logits: Tensor, peaks: Tensor, rows: Sequence[tuple[Tensor, Draw]]) -> Tensor:
    draws, size = [draw for _, draw in rows], logits.shape[1]
    with np.errstate(divide="ignore"):
        settings = np.array([(d.temperature, np.log(np.float32(d.min_p)), d.top_p, d.uniform) for d in draws])
    precise = np.float32 if logits.is_mps else np.float64
    temperatures, least_gaps, top_ps, uniforms = _beside(logits, settings.astype(precise)).T[:, :, None]

    # Subtracting before dividing keeps a low temperature from overflowing.
    gaps = (logits - peaks[:, None]) / temperatures.float()
    if any(draw.min_p for draw in draws):
        gaps.masked_fill_(gaps < least_gaps.float(), -torch.inf)
    if any(limits := [draw.top_k if 0 < draw.top_k < size else 0 for draw in draws]):
        counts = _beside(logits, limits)[:, None]
        least_logits = logits.topk(max(limits)).values.gather(1, (counts - 1).clamp(min=0))
        gaps.masked_fill_((logits < least_logits) & (counts > 0), -torch.inf)
    weights = _as_integers(gaps.exp().nan_to_num_(0))
    if any(draw.top_p < 1 for draw in draws):
        weights = _nucleus(weights, top_ps)

    for index, (row, draw) in enumerate(rows):
        if draw.rewrite:  # Without top-p, a token whose weight is too small to count still has its logit.
            dropped = weights[index] == 0 if draw.top_p < 1 else gaps[index] == -torch.inf
            row.div_(temperatures[index].float()).masked_fill_(dropped, -torch.inf)
    running = weights.cumsum(1)
    totals = running[:, -1:]
    return torch.searchsorted(running, torch.minimum((uniforms * totals).long(), totals - 1), right=True)[:, 0]


def _nucleus(weights: Tensor, top_ps: Tensor) -> Tensor:
    """Zeroes all but the fewest largest weights that hold each row's share. Of equals, the lower ids stay."""
    ordered, ids = weights.sort(dim=1, descending=True, stable=True)
    running = ordered.cumsum(1)
    is_enough = (running - ordered >= top_ps * running[:, -1:]) & (top_ps < 1)
    is_enough[:, 0] = False
    return weights.scatter_(1, ids, ordered.masked_fill_(is_enough, 0))


def _places(logits: Tensor, ids: Sequence[tuple[int, Indexes]]) -> Tensor:
    """In the flattened logits, for pairs of a row and some of its ids."""
    return _beside(logits, np.concatenate([own + row * logits.shape[1] for row, own in ids]))


def _add_biases_and_penalties(logits: Tensor, edits: Sequence[Edits]) -> None:
    flat = logits.view(-1)

    def for_each_id(values: list[float], ids: list[tuple[int, Indexes]]) -> Tensor:
        return _beside(logits, np.repeat(np.array(values, np.float32), [len(own) for _, own in ids]))

    if biases := [(row, own.bias) for row, own in enumerate(edits) if own.bias]:
        places = _places(logits, [(row, bias.ids) for row, bias in biases])
        flat[places] += _beside(logits, np.concatenate([bias.amounts for _, bias in biases]))
    if repetitions := [(row, own.repetition) for row, own in enumerate(edits) if own.repetition]:
        ids = [(row, repetition.ids) for row, repetition in repetitions]
        places, penalties = _places(logits, ids), for_each_id([own.penalty for _, own in repetitions], ids)
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties)
    if counted := [(row, own.counts) for row, own in enumerate(edits) if own.counts]:
        ids = [(row, counts.ids) for row, counts in counted]
        places = _places(logits, ids)
        flat[places] -= _beside(logits, np.concatenate([own.frequency * own.counts for _, own in counted]))
        flat[places] -= for_each_id([own.presence for _, own in counted], ids)


_Masks = tuple[bytes, ...]
"""A token needs its bit in all of them."""


def _packed(distinct: tuple[_Masks, ...], size: int, device: torch.device) -> Tensor:
    masks = [[np.frombuffer(mask, np.uint8, ceil_div(size, 8)) for mask in own] for own in distinct]
    return torch.tensor(np.stack([np.bitwise_and.reduce(own) for own in masks]), device=device)


def _ban(logits: Tensor, edits: Sequence[Edits]) -> None:
    if banned := [(row, ids) for row, own in enumerate(edits) for ids in own.banned]:
        logits.view(-1).index_fill_(0, _places(logits, banned), -torch.inf)
    for turn in range(max(len(own.postponed) for own in edits)):
        postponed = [(row, own.postponed[turn]) for row, own in enumerate(edits) if turn < len(own.postponed)]
        without = logits.view(-1).index_fill(0, _places(logits, postponed), -torch.inf).view_as(logits)
        logits.copy_(torch.where(without.amax(1, keepdim=True) == -torch.inf, logits, without))
