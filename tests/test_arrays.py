"""The decoder on other libraries' arrays."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch

from w2v2_kernels import CTCDecoder
from w2v2_kernels.ctc.arrays import as_tensor

from .support.spoken import LETTERS, say

pytestmark = pytest.mark.filterwarnings("error")

DECODER = CTCDecoder(LETTERS)
LOGITS = torch.cat([say(LETTERS, "ONE TWO"), say(LETTERS, "SIX TEN")])
LENGTHS, TEXTS = [14, 6], ["ONE TWO", "SIX"]


class Foreign:
    """An array that offers DLPack and nothing else: no length, no items, no NumPy."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Early:
    """From before DLPack had versions, and with no word of its device."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def backwards(array):
    return np.flip(np.flip(array).copy())


def spaced(array):
    return array.repeat(2, -1)[..., ::2]


def in_records(array):
    """Its strides are no multiple of its items, which are not aligned."""
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def assert_decodes(wrap, logits, lengths):
    for search in (DECODER.greedy, DECODER.beam):
        assert [found.text for found in search(wrap(logits), wrap(lengths))] == TEXTS
    assert DECODER.align(wrap(logits), wrap(lengths), TEXTS) == DECODER.align(as_tensor(logits), LENGTHS, TEXTS)
    assert DECODER.batch_decode(wrap(logits)).text == ["ONE TWO", "SIX TEN"]
    assert DECODER.batch_decode([wrap(logits[0]), wrap(logits[1, :6])]).text == TEXTS
    assert DECODER.decode(wrap(logits[0])).text == DECODER.decode_beams(wrap(logits[0]))[0].text == TEXTS[0]
    for stream in (DECODER.stream(), DECODER.stream(greedy=True)):
        stream.feed(wrap(logits[0]))
        assert stream.finish().text == TEXTS[0]


@pytest.mark.parametrize("form", [np.asarray, read_only, backwards, spaced, np.asfortranarray])
@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_every_method_takes_every_layout(wrap, form):
    if wrap is Foreign and form is read_only and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("this NumPy does not export read-only arrays")
    logits = form(LOGITS.numpy().copy())
    assert_decodes(wrap, logits, form(np.array(LENGTHS, np.int32)))
    np.testing.assert_array_equal(logits, LOGITS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_every_float_type_on_this_machines_device(native, dtype):
    assert_decodes(Foreign, LOGITS.to(native.device, dtype), torch.tensor(LENGTHS, device=native.device))


def test_early_dlpack():
    assert_decodes(Early, backwards(LOGITS.numpy()), np.array(LENGTHS, np.uint32))


def test_what_only_numpy_can_hold():
    assert_decodes(np.asarray, in_records(LOGITS.numpy()), in_records(np.array(LENGTHS)))
    assert_decodes(np.asarray, LOGITS.numpy().astype(">f4"), np.array(LENGTHS, ">i2"))


@pytest.mark.parametrize("form", [read_only, spaced, np.asfortranarray, partial(np.broadcast_to, shape=(3, 2, 4))])
def test_memory_is_shared_and_kept_alive(form):
    array = form(np.ones((2, 4), np.float32))
    tensor, address, alive = as_tensor(array), array.ctypes.data, weakref.ref(array)
    del array
    assert (tensor.data_ptr(), alive() is not None) == (address, True)
    assert as_tensor(Foreign(tensor)).data_ptr() == address
    del tensor
    assert alive() is None


def test_an_array_that_dlpack_cannot_describe_is_asked_for_numpy():
    class Sharded:
        def __dlpack__(self, **terms):
            raise BufferError("it is on several devices")

    with pytest.raises(BufferError, match="several devices"):
        DECODER.greedy(Sharded())
    Sharded.__array__ = lambda self, dtype=None, copy=None: LOGITS.numpy()
    assert DECODER.greedy(Sharded()) == DECODER.greedy(LOGITS)


@pytest.mark.parametrize("search", [DECODER.greedy, DECODER.beam], ids=["greedy", "beam"])
def test_bad_arrays_are_refused_as_tensors_are(search):
    with pytest.raises(ValueError, match="must be floating-point"):
        search(Foreign(LOGITS.long()))
    with pytest.raises(ValueError, match="one non-negative integer per clip"):
        search(Foreign(LOGITS), Foreign(torch.tensor([3.0, 2.0])))
