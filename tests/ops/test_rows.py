import pytest
import torch
from contract import assert_gradcheck, assert_matches_reference, assert_threads_agree, strided

from charcnn_ext.ops import unique_rows
from charcnn_ext.ops.rows import gather_rows

pytestmark = pytest.mark.usefixtures("cpu_path")


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (1, 1), (500, 1), (2000, 5), (50, 70)])
def test_unique_rows_in_order_of_appearance(shape):
    ids = (torch.randint(3, shape) - 1) << 40
    distinct, index = unique_rows(strided(ids))
    assert torch.equal(distinct[index], ids)
    assert list(map(tuple, distinct.tolist())) == list(dict.fromkeys(map(tuple, ids.tolist())))


def test_gather_rows(set_threads):
    index = torch.randint(40, (900,))
    for check in (assert_matches_reference, lambda *case: assert_threads_agree(*case, set_threads)):
        check(lambda values: gather_rows(values, index), [torch.randn(45, 101)])
    assert_gradcheck(lambda values: gather_rows(values, index[:9] % 3), [torch.randn(4, 2)])
