import numpy as np
import pyarrow as pa
import pytest

from bayesclick.data import vocabulary
from bayesclick.data.vocabulary import Vocabulary


@pytest.mark.parametrize("kind", [pa.int64(), pa.large_string()])
def test_many_small_searches_stop_scanning_and_give_the_same_codes(kind, monkeypatch):
    known = Vocabulary().extend(pa.array([7, 2**62 + 1, 2**62, 3]).cast(kind))[0]
    asked = pa.array([3, 99, 2**62, 7]).cast(kind)
    for _ in range(vocabulary._SCANS_AN_INDEX):
        np.testing.assert_array_equal(known.extend(asked)[1], [3, 4, 2, 0])
    np.testing.assert_array_equal(known.extend(pa.array([None, 7]).cast(kind))[1], [4, 0])
    monkeypatch.setattr(vocabulary.pc, "index_in", None)
    grown, codes = known.extend(asked)
    np.testing.assert_array_equal(codes, [3, 4, 2, 0])
    assert (len(known), len(grown)) == (4, 5)
