import contextlib
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_byz.common import specs
from ddp_byz.errors import InputError

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def my_part(
    f: int,
    size: Annotated[int, "a note"] = 2,
    tau: float | None = None,
    exact: bool = False,
    of: Literal["model", "the_delta"] = "model",
    label: str = "",
    anything=None,
):
    """A part with every kind of parameter.

    Only the first line is shown.
    """


TABLE = {"my_part": my_part}

names = st.from_regex(r"[a-z][a-z0-9_]{0,8}", fullmatch=True)
numbers = st.integers() | st.floats(allow_nan=False)
options = st.dictionaries(names, names | numbers.map(str), max_size=4)
chains = st.lists(st.builds(specs.Spec, names, options), min_size=1, max_size=3)
pieces = ["my_part", "size", "tau", "of", "anything", "none", "1e", *":,=+-_ 19()[]{}'\\\0é"]
near_specs = st.lists(st.sampled_from(pieces), max_size=12).map("".join)


def resolve(text):
    return specs.resolve(text, TABLE, "part", given=["f"]).keywords


@quick
@given(chains)
def test_a_chain_reads_back_as_it_was_written(chain):
    text = "+".join(map(str, chain))
    assert list(map(specs.parse, specs.split_chain(text))) == chain


@quick
@given(chains)
def test_case_dashes_spaces_and_key_order_do_not_matter(chain):
    def respell(name):
        return f" {name.upper().replace('_', '-')} "

    loose = "+".join(
        f"{respell(name)}:" + ",".join(f"{respell(k)}= {v} " for k, v in reversed(values.items()))
        for name, values in chain
    )
    canonical = specs.canonical("+".join(map(str, chain)))
    assert specs.canonical(loose) == canonical == specs.canonical(canonical)


@quick
@given(st.integers(), st.floats(allow_nan=False))
def test_numbers_arrive_exactly(size, tau):
    text = specs.canonical(f"my_part:tau={tau},size={size}")
    assert resolve(text) == {"size": size, "tau": tau}


@settings(quick, max_examples=500)
@given(st.sampled_from(["", "my_part:", "my_part:anything="]), near_specs)
def test_any_text_resolves_or_is_an_input_error(start, text):
    with contextlib.suppress(InputError):
        resolve(specs.canonical(start + text))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("tau=1e+1", 10.0),
        ("tau=None", None),
        ("size=+3", 3),
        ("exact=TRUE", True),
        ("of=The-Delta", "the_delta"),
        ("label=C:/a b=é", "C:/a b=é"),
        ("anything=false", False),
        ("anything=1e-3", 0.001),
        ("anything=word", "word"),
        ("anything=(0.9, 0.99)", (0.9, 0.99)),
        ("anything=[[1],[2,3]]", [[1], [2, 3]]),
        ("anything=((1,2),(3,4))", ((1, 2), (3, 4))),
        ("anything={[]}", "{[]}"),
    ],
)
def test_values_take_their_parameters_types(option, value):
    [found] = resolve(f"My-Part:{option}").values()
    assert found == value and type(found) is type(value)


def test_a_dotted_path_keeps_its_case():
    assert specs.canonical("My.Rule:B=1,A-x=2") == "My.Rule:A_x=2,B=1"
    assert specs.resolve(f"{__name__}.my_part:f=1", {}, "part").func is my_part


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no name"),
        ("my_prat", "Unknown part 'my_prat'. Did you mean 'my_part'?"),
        ("zzz", "Choose from: my_part."),
        ("my_part:size", "write 'size' as key=value"),
        ("my_part:size=1,Size=2", "'size' is given twice"),
        ("my_part:sise=1", "Did you mean 'size'?"),
        ("my_part:f=1", "Unknown my_part parameter"),
        ("my_part:size=two", "my_part:size must be a whole number, not 'two'"),
        ("my_part:exact=2", "must be true or false"),
        ("my_part:of=x", "must be model or the_delta"),
        ("math.pi", "is not a class or a function"),
        ("math.nothing", "Cannot import the part 'math.nothing'"),
        ("builtins.dict", "builtins.dict"),
        ("textwrap.indent", "needs a value: write textwrap.indent:text=..."),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError) as error:
        resolve(text)
    assert message in str(error.value)


def test_a_module_that_fails_to_import_is_named_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "broken_part.py").write_text("import no_such_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"'broken_part\.Part'.*no_such_dependency"):
        resolve("broken_part.Part")


def test_a_submodule_that_fails_to_import_is_named_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "own_parts").mkdir()
    (tmp_path / "own_parts" / "broken.py").write_text("import no_such_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=r"'own_parts\.broken\.Part'.*no_such_dependency"):
        resolve("own_parts.broken.Part")


def test_describe():
    [(spec, summary)] = specs.describe(TABLE, given=["label", "anything"]).items()
    assert spec == "my_part:f=...,size=2,tau=None,exact=False,of=model"
    assert summary == "A part with every kind of parameter."
