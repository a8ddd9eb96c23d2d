import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.test_parser import is_tree
from tilt_hf import TiltError
from tilt_hf.data.files.treebank import read_trees


def word(index, head, form="w"):
    return f"{index}\t{form}\t_\tX\t_\t_\t{head}\tdep\t_\t_"


def test_every_valid_file_is_read_and_written_back_unchanged(shared_data):
    cases = shared_data("conllu_cases")
    # From level 3 on, a file breaks only annotation guidelines.
    paths = [*cases.glob("valid/*"), *cases.glob("invalid-level4-5/*")]
    assert len(paths) == 11
    for path in paths:
        written = "".join(tree.with_parse(tree.heads, tree.relations) for tree in read_trees(path))
        assert written == path.read_text("utf-8"), path


def test_an_invalid_file_gives_whole_trees_or_its_name_and_line(shared_data):
    refused = set()
    for path in shared_data("conllu_cases").glob("invalid-*/*"):
        try:
            assert all(is_tree(tree.heads) for tree in read_trees(path))
        except TiltError as error:
            assert re.match(rf"{re.escape(str(path))}, line \d+: ", str(error))  # noqa: PT017
            refused.add(path.stem)
    assert refused >= {
        "duplicate-id",
        "empty-head",
        "invalid-head",
        "multiple-roots",
        "self-cycle-head",
    }


def test_ranges_and_empty_nodes_are_not_words(tmp_path):
    lines = [
        "# a",
        word("1-2", "_"),
        word(1, 2, "a"),
        word(2, 0, "#"),
        word("2.1", "_"),
        word(3, 2, "c d"),
    ]
    (tmp_path / "a.conllu").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    [tree] = read_trees(tmp_path / "a.conllu")
    assert (tree.forms, tree.heads) == (["a", "#", "c d"], [2, 0, 2])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([word(1, 0), word(3, 1)], "line 4: .*ID.*'3'"),
        ([word(1, 0), word(2, 3)], "line 4: HEAD '3'"),
        ([word(1, "_")], "line 3: HEAD '_'"),
        ([word(1, 0), word(2, 0)], "line 4: .*HEAD 0"),
        ([word(1, 0), word(2, 3), word(3, 2)], "line 4: .*cycle"),
        ([word(1, 0).replace("\t", " ")], "line 3: .*10 columns"),
        (["# only a comment"], "line 3: .*no words"),
    ],
)
def test_a_fault_is_named_with_its_line(lines, message, tmp_path):
    (tmp_path / "a.conllu").write_text("\n".join([word(1, 0), "", *lines]))
    with pytest.raises(TiltError, match=f"a.conllu, {message}"):
        list(read_trees(tmp_path / "a.conllu"))


@given(st.integers(1, 4).flatmap(lambda n: st.lists(st.integers(0, n), min_size=n, max_size=n)))
def test_exactly_the_trees_are_accepted(tmp_path_factory, heads):
    path = tmp_path_factory.getbasetemp() / "heads.conllu"
    path.write_text("\n".join(word(*pair) for pair in enumerate(heads, 1)))
    if is_tree(heads):
        assert [tree.heads for tree in read_trees(path)] == [heads]
    else:
        with pytest.raises(TiltError):
            list(read_trees(path))
