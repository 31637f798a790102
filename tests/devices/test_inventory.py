import pytest

from abreast.devices.inventory import Mask


@pytest.mark.parametrize(
    ("text", "entries", "flaw"),
    [
        ("1,3,4", ("1", "3", "4"), None),
        ("1, 03,", ("1", "3"), None),
        ("1gpu,2", ("1", "2"), None),
        ("", (), None),
        ("-1", (), None),
        ("GPU-ab,GPU-cd", ("GPU-ab", "GPU-cd"), None),
        ("MIG-GPU-ab/1/0", ("MIG-GPU-ab/1/0",), None),
        ("0,2,-1,1", ("0", "2"), "stops reading at '-1'"),
        ("0,,1", ("0",), "stops reading at ''"),
        ("[0,1]", (), "stops reading at '[0'"),
        ("GPU-ab,1", ("GPU-ab",), "stops reading at '1'"),
        ("0,1,0", (), "0 is repeated"),
    ],
)
def test_masks_are_read_as_cuda_reads_them(text, entries, flaw):
    mask = Mask.parse(text)
    assert mask.entries == entries
    assert mask.flaw is None if flaw is None else flaw in mask.flaw
