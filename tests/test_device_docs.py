"""docs/devices.md says what the table of targets and the providers say."""

import itertools
import re

import pytest

from fusewright import ops
from fusewright.commands.samples import typical_calls
from fusewright.kernels.targets import FAMILIES, assuming, target_named
from fusewright.ops.definition.registry import candidates
from tests.support import CHECKOUT


def table(heading):
    """The header and the rows of the first table under a heading."""
    lines = (CHECKOUT / "docs/devices.md").read_text().partition(f"## {heading}\n\n")[2].splitlines()
    rows = itertools.takewhile(lambda line: line.startswith("|"), lines)
    header, _, *body = ([cell.strip() for cell in row[1:-1].split("|")] for row in rows)
    return header, body


def names(cell):
    return re.findall("`(.+?)`", cell)


def test_the_targets_are_the_tables():
    for row, family in zip(table("Targets")[1], FAMILIES, strict=True):
        name, vendor, *sizes, float8, lacks, relatives = row
        assert (name, vendor, tuple(names(lacks))) == (f"`{family.name}`", family.vendor, family.lacks)
        assert float8.strip("`") == (family.float8 or "")
        assert sizes == (["", ""] if "triton" in family.lacks else [str(family.warp_size), str(family.shared_kib)])
        assert all(target_named(relative).family is family for relative in names(relatives))


@pytest.mark.parametrize("name", [family.name for family in FAMILIES])
def test_an_op_is_unavailable_exactly_where_no_kernel_serves_it(name):
    header, body = table("What has run where")
    (column,) = [place for place, cell in enumerate(header) if name in names(cell)]
    cells = {op: row[column] for row in body for op in names(row[0])}
    assert cells.keys() == {op for op in ops.__all__ if op.islower()} - {"all_to_all"}
    assert set(cells.values()) <= {"run on hardware", "compiled only", "stand-in only", "unavailable"}

    served = {"dual_all_reduce"} if target_named(name).runs_dual_all_reduce else set()
    with assuming(target_named(name)):
        for op, (call, *_) in typical_calls().items():
            if any(provider.name != "reference" for provider in candidates(call, None)):
                served.add(op.name)
    assert {op for op, cell in cells.items() if cell != "unavailable"} == served
