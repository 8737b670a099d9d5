"""The `forward` of each swapped head: the stock one, corrected wherever it would look at padded frames."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutput
from transformers.utils.generic import can_return_tuple

from .. import ops
from ..nn.conv_stack import count_frames
from ..nn.fusing import dropout_rate, has_hooks, obstacle, project
from ..nn.unpadded import is_exporting
from ..packing import Layout, Lengths
from . import stages
from .base_model import Call, encode, read_lengths, zero_padding
from .binding import foreign_forward, is_whole, stock_forward
from .families import base_of, family_of, is_base_model

NOT_BLANK = -1e4
"""In padded frames, the logit of every token but the blank, whose logit is 0."""


def _head(forward: Callable) -> Callable:
    """Leave the head stock if its base model is, as after `revert(model.wav2vec2)`."""
    packed = can_return_tuple(forward)

    @wraps(forward)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        return packed(self, *args, **kwargs) if reaches_packed_base(self) else stock_forward(self)(*args, **kwargs)

    return checked


def reaches_packed_base(head: Any) -> bool:
    """Whether the base model is swapped and will get our `Call`, as it does through PEFT and `torch.compile`."""
    module = head.base_model
    while "_orig_mod" in module._modules or hasattr(type(module), "get_base_model"):
        module = module._orig_mod if "_orig_mod" in module._modules else module.get_base_model()
    return is_whole(module)


def _stock(self: Any, input_values: Tensor, mask: Tensor | None, call: Call, **kwargs: Any) -> Any:
    # Stock adds the mask up in its own dtype, which goes wrong in half precision.
    mask = None if mask is None else (mask != 0).int() if is_exporting() else mask != 0
    return stock_forward(self)(input_values, mask, w2v2_call=call, return_dict=True, **kwargs)


@_head
def ctc(
    self: Any, input_values: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
) -> Any:
    call = Call(read_lengths(input_values, attention_mask), kwargs.get("mask_time_indices"))
    extras = any(stages.asks_for(self, kwargs, output) for output in ("output_hidden_states", "output_attentions"))
    # A loss function that the user has set expects stock's arguments.
    theirs = labels if hasattr(self, "_loss_function") or is_exporting() else None
    # Fetching the labels later would wait for the whole forward pass.
    ours = None if labels is None or theirs is not None else labels.cpu()
    if theirs is None and not (extras or is_exporting() or ctc_obstacle(self)):
        hidden, _ = encode(self.base_model, input_values, call)
        dropout = ops.Draws(hidden.packed.device)(dropout_rate(self.dropout))
        logits = hidden.holding(project(self.lm_head, ops.activate(hidden.packed, dropout=dropout)))
        dense = logits.layout.is_dense(logits.width)
        rows = logits.rows(None if dense else blank_row(logits.packed, self.config.pad_token_id))
        # The loss keeps the packed logits, and users may edit the rows in place.
        rows = rows.clone() if dense and ours is not None else rows
        return CausalLMOutput(loss=_ctc_loss(self, logits.packed, logits.layout, ours), logits=rows)
    output = _stock(self, input_values, attention_mask, call, labels=theirs, **kwargs)
    if call.real is not None:
        real = call.real[:, :, None].to(output.logits.device)
        output.logits = output.logits.where(real, blank_row(output.logits, self.config.pad_token_id))
    return output if ours is None else replace(output, loss=_ctc_loss(self, output.logits, call.frames, ours))


def _ctc_loss(model: Any, logits: Tensor, lengths: Layout | Lengths, labels: Tensor | None) -> Tensor | None:
    """Labels are padded with -100 or with the pad token, which is the blank."""
    if labels is None:
        return None
    config = model.config
    if config.pad_token_id is None:
        raise ValueError("the CTC loss needs config.pad_token_id, which is the blank")
    labels = torch.atleast_2d(labels).flatten(1).long()
    labels = labels.masked_fill(labels == config.pad_token_id, -100)
    settings = config.pad_token_id, config.ctc_loss_reduction, config.ctc_zero_infinity
    return ops.ctc_loss(logits, labels, lengths, None, *settings)


def ctc_obstacle(model: Any) -> str | None:
    """Why the CTC head has to run on padded rows."""
    base = model.base_model
    if has_hooks(base) or "_hf_hook" in base.__dict__ or not is_base_model(base):
        return f"{model.base_model_prefix} has a hook or a wrapper"
    if foreign_forward(model) or type(model).forward is not family_of(model).classes("ForCTC")[0].forward:
        return "the model has a forward of its own"
    return obstacle({"dropout": model.dropout, "lm_head": model.lm_head})


def blank_row(logits: Tensor, blank: int | None) -> Tensor:
    """A confident blank, because users and pipelines decode the whole rectangle."""
    token = torch.arange(logits.shape[-1], device=logits.device)
    return torch.where(token == (blank or 0), 0.0, NOT_BLANK).to(logits.dtype)


@_head
def sequence_classification(
    self: Any, input_values: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
) -> Any:
    call = Call(read_lengths(input_values, attention_mask), kwargs.get("mask_time_indices"))
    return _stock(self, input_values, attention_mask, call, labels=labels, **kwargs)


@_head
def frame_classification(
    self: Any, input_values: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
) -> Any:
    call = Call(read_lengths(input_values, attention_mask), kwargs.get("mask_time_indices"))
    output = _stock(self, input_values, attention_mask, call, labels=labels, **kwargs)
    if call.real is not None:
        real = call.real.to(output.logits.device)
        output.logits = zero_padding(output.logits, real[:, :, None])
        if labels is not None:
            # Stock averages over padded frames too.
            targets = labels.view(-1, self.num_labels).argmax(1).to(real.device).where(real.flatten(), -100)
            output.loss = F.cross_entropy(output.logits.flatten(0, 1), targets)
    return output


@_head
def x_vector(
    self: Any, input_values: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
) -> Any:
    call = Call(read_lengths(input_values, attention_mask), kwargs.get("mask_time_indices"))
    if attention_mask is not None:
        # Stock's count of the frames to pool forgets the TDNN's dilation. A shorter mask makes up for that.
        config = self.config
        spread = [
            (kernel - 1, dilation) for kernel, dilation in zip(config.tdnn_kernel, config.tdnn_dilation, strict=True)
        ]
        hop = stages.samples_per_output(base_of(self))
        forgotten = sum(taps * (dilation - 1) for taps, dilation in spread)
        attention_mask = F.pad(attention_mask[:, forgotten * hop :], (0, min(forgotten * hop, input_values.shape[1])))
        frames = self._get_feat_extract_output_lengths(torch.tensor(call.lengths)).tolist()
        if min(frames) <= (needed := sum(taps * dilation for taps, dilation in spread)):
            row = frames.index(min(frames))
            raise ValueError(f"clip {row} has {max(0, frames[row])} frames, and an x-vector needs more than {needed}")
    return _stock(self, input_values, attention_mask, call, labels=labels, **kwargs)


@_head
def pre_training(
    self: Any,
    input_values: Tensor,
    attention_mask: Tensor | None = None,
    mask_time_indices: Tensor | None = None,
    sampled_negative_indices: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    counted = None if mask_time_indices is None else mask_time_indices.bool()
    call = Call(read_lengths(input_values, attention_mask), counted)
    if counted is None and attention_mask is not None and sampled_negative_indices is None:
        # With no time mask, stock takes the perplexity over every frame.
        geometry = stages.conv_geometry(base_of(self))
        width, *frames = (count_frames(length, *geometry) for length in (input_values.shape[1], *call.lengths))
        counted = (torch.arange(width) < torch.tensor(frames)[:, None]).to(input_values.device)
    kwargs |= {"mask_time_indices": counted, "sampled_negative_indices": sampled_negative_indices}
    output = _stock(self, input_values, attention_mask, call, **kwargs)
    if call.real is not None:
        output.projected_states = zero_padding(output.projected_states, call.real[:, :, None])
        if output.projected_quantized_states.shape[1] == call.real.shape[1]:
            output.projected_quantized_states = zero_padding(output.projected_quantized_states, call.real[:, :, None])
    return output
