"""The manual's figures follow from recorded results. Those here are made up."""

import json
from xml.etree import ElementTree

import pytest

from bench import figures
from bench.harness.results import Results, Row
from bench.manual import fp8_tables, kernel_tables, layer_tables, pages, plot
from bench.suites.cases import Settings
from bench.suites.kernels.cases import PARTS

ROWS = {
    "floor": [5, 100],
    "twinmoe": [10, 200],
    "marlin": [40, 400],
    "humming": [45, 300],
    "humming-grouped": [50, 100],
}


def make_run(device="a GPU", **cases):
    rows = {
        case: {name: Row(list(t)) for name, t in times.items()} for case, times in cases.items()
    }
    settings = Settings(tokens=(1, 64), command="python -m bench --check")
    return Results(device, settings, rows, versions={"torch": "2.11"})


def unwrapped(text):
    return " ".join(text.split())


@pytest.fixture
def root(tmp_path):
    """Pages with every block."""
    (tmp_path / pages.RESULTS).mkdir(parents=True)
    (tmp_path / "docs").mkdir()
    blocks = [f"<!-- bench: {name} -->\nold\n<!-- end -->\n" for name in (*pages.BLOCKS, "runs")]
    (tmp_path / "README.md").write_text(f"before\n{blocks[0]}after\n")
    (tmp_path / "docs/performance.md").write_text("between\n".join(blocks[1:]))
    return tmp_path


def test_table_marks_lost_cells_and_plot_has_each_curve(tmp_path, capsys):
    run = {"device": "a GPU", "tokens": [1, 64], "microseconds": {"case": ROWS}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    figures.main(tmp_path / "run.json", tmp_path / "plot.svg")
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| case | 10.0 / 40.0 | 200 / **100** |",
        "| Speed-up, 1.41 in all | 4.00 | 0.50 |",
    ]
    groups = ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}g")
    assert {group.get("id") for group in groups} >= set(plot.CURVES)


def test_curves_take_the_faster_variant_over_the_cases_that_all_have():
    described = plot.describe(make_run(a=ROWS, b={"floor": [1, 1], "twinmoe": [7, 7]}))
    assert described.startswith("Mean of 1 layers")
    assert described.endswith("Marlin: 8.000, 4.000. Humming: 9.000, 1.000. twinmoe: 2.000, 2.000")


@pytest.mark.parametrize(
    ("time", "verdict"),
    [
        (97, "wins 2, ties 0 (within 2%) and loses none."),
        (99, "wins 1, ties 1 (within 2%) and loses none."),
        (101, "wins 1, ties 1 (within 2%) and loses none."),
        (
            103,
            "wins 1, ties 0 (within 2%) and loses 1. At worst it takes 3% longer: a at 64 tokens.",
        ),
    ],
)
def test_wins_and_losses_are_counted(time, verdict):
    run = make_run(a=ROWS | {"twinmoe": [10, time]})
    assert verdict in unwrapped(layer_tables.headline(run))
    assert verdict in unwrapped(layer_tables.layer(run))
    mean = f"{(4 * 100 / time) ** 0.5:.2f} times as fast as the better of vLLM's Marlin and Humming"
    assert mean in unwrapped(layer_tables.headline(run))


def test_a_failed_peer_is_named_and_claims_only_those_that_ran():
    run = make_run(a=ROWS)
    for name in "humming", "humming-grouped":
        run.rows["a"][name].failure = "a fault"
    assert "2.83 times as fast as vLLM's Marlin, over" in unwrapped(layer_tables.headline(run))
    assert "- humming failed on a, and is left out there." in layer_tables.layer(run)


def test_options_are_set_against_the_layer_without_them():
    others = {"twinmoe-invariant": [11, 300], "twinmoe-same": [10, 100], "twinmoe-fp8": [12, 150]}
    run = make_run(a=ROWS | others)
    assert layer_tables.options(run).splitlines()[2:] == [
        "| `batch_invariant=True` | 10% | 50% | a at 64 tokens, 50% |"
    ]
    assert layer_tables.skew(run).splitlines()[2:] == [
        "| `same` | 1.00 | 0.50 | a at 1 token, 1.00 |"
    ]
    assert layer_tables.fp8_activations(run).endswith("| a | 12.0 / 10.0 | 150 / 200 |")


def test_eight_bits_are_set_against_the_best_peer_and_sixteen():
    ours = {"twinmoe": [30, 300], "twinmoe-fp8": [20, 200], "twinmoe-fp8-token": [10, 100]}
    peers = {"deepgemm": [40, 100], "humming-a8": [80, 800], "vllm-triton": [1, 1]}
    cases = {"qwen3-30b-fp8": ours | peers, "gpt-oss-mxfp4": ours | {"matmul-ogs": [60, 600]}}
    run = make_run(**cases)
    run.rows["qwen3-30b-fp8"]["vllm-triton"].failure = "wrong"
    for rows in run.rows.values():
        for row in rows.values():
            row.errors = [0, row.microseconds[0] / 1000]
    lines = fp8_tables.against_peers(run).splitlines()
    assert lines[2:5] == [
        "| qwen3-30b-fp8 | DeepGEMM | 40.0 / 20.0 / 30.0 | **100** / 200 / 300 "
        "| 4.0% / 2.0% / 3.0% |",
        "| gpt-oss-mxfp4 |  | none / 10.0 / 30.0 | none / 100 / 300 | none / 1.0% / 3.0% |",
        "| Speed-up over the peer, 1.00 in all |  | 2.00 | 0.50 |  |",
    ]
    assert "takes 60.0 / 600 on gpt-oss-mxfp4" in unwrapped(" ".join(lines))
    assert "vllm-triton failed on qwen3-30b-fp8" in lines[-1]


@pytest.mark.parametrize(
    ("part", "row"),
    [
        ("masked", "| 32x1024x2048 | 256 | 22.0 / 12.0 | 22.0 / 12.0 | 22.0 / 12.0 | 42.0 |"),
        ("nvfp4", "| `nvfp4_quantize` | 21.0 / 11.0 | 22.0 / 12.0 |"),
        ("batched", "| qwen3-30b-int4 32 tokens | 23.0 | 43.0 | 33.0 |"),
        ("block", "| kimi-k2-int4 | 21.0 | 31.0 | 8.0 | 41.0 |"),
        ("exchange", "| `all_gather` | FP8 | 21.0 / 11.0 | 1.0 | 22.0 / 12.0 | 2.0 |"),
        ("fused", "| kimi-k2-int4 8 ranks | 31.0 / 21.0 | 32.0 / 22.0 |"),
    ],
)
def test_kernel_tables(part, row):
    """A time's tens count the contenders, from the floor, and its units the sizes."""
    run, write = make_run(), getattr(kernel_tables, part)
    assert write(run) == ""
    for case in PARTS[part]:
        units = range(1, 1 + len(case.sizes))
        run.columns[case.label] = case.sizes
        run.rows[case.label] = {
            name: Row([10 * tens + u for u in units], wire_bytes=[10**6 * u for u in units])
            for tens, name in enumerate(("floor", *case.contenders), 1)
        }
    assert row in write(run)


def test_results_come_back_without_an_unfinished_case(tmp_path):
    run = make_run(a=ROWS, b=ROWS)
    run.rows["a"] |= {"triton": Row(skipped="absent"), "bad": Row([1], failure="a fault")}
    run.unfinished = "b"
    run.save(tmp_path / "run.json")
    loaded = Results.load(tmp_path / "run.json")
    assert loaded.rows == {"a": run.rows["a"]}
    assert (loaded.settings, loaded.versions) == (run.settings, run.versions)


def test_rewriting_fills_what_is_recorded_and_a_change_makes_it_stale(root):
    layer = root / pages.RESULTS / "layer.json"
    make_run(a=ROWS).save(layer)
    pages.rewrite(root)
    assert pages.find_stale(root) == []
    readme, page = ((root / name).read_text() for name in pages.PAGES)
    assert readme.startswith(
        "before\n<!-- bench: headline -->\n\n"
        "With 16-bit activations on an a GPU the routed layer is 1.41"
    )
    assert readme.endswith("\n\n<!-- end -->\nafter\n")
    assert "old" not in page
    assert "| `layer` | `python -m bench --check` | a GPU | torch 2.11 |" in page
    assert page.count("Not recorded: `python -m bench.record kernels`") == len(PARTS)

    (root / "README.md").write_text(readme.replace("1.41", "1.51"))
    assert pages.find_stale(root) == ["README.md"]
    make_run(a=ROWS | {"twinmoe": [10, 90]}).save(layer)
    assert pages.find_stale(root) == [*pages.PAGES, pages.PLOT]


def test_runs_that_were_cut_off_at_once_give_no_table(root):
    for name in pages.RUNS.keys() - {"layer"}:
        make_run().save(root / pages.RESULTS / f"{name}.json")
    pages.rewrite(root)
    assert (root / "docs/performance.md").read_text().count("Not recorded") == len(pages.BLOCKS) - 1


def test_runs_on_different_cards_are_refused(root):
    for name, device in ("layer", "H100"), ("dense", "H200"):
        make_run(device, a=ROWS).save(root / pages.RESULTS / f"{name}.json")
    with pytest.raises(ValueError, match="layer on H100, dense on H200"):
        pages.rewrite(root)


def test_the_manual_agrees_with_the_recorded_results():
    """If not, run `python -m bench.figures`."""
    runs = pages.load_runs(pages.ROOT)
    text = "\n".join((pages.ROOT / page).read_text() for page in pages.PAGES)
    recorded = [name for name, (run, _) in pages.BLOCKS.items() if run in runs]
    assert sorted(pages.BLOCK.findall(text)) == sorted([*recorded, "runs"])
    assert pages.find_stale(pages.ROOT) == []
