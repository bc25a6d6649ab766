import csv
import json
import re
from html.parser import HTMLParser

import matplotlib
import pytest

from ddp_byz import report
from ddp_byz.config.files import dump_config
from ddp_byz.config.schema import Config
from ddp_byz.errors import InputError
from ddp_byz.studies.plan import Plan, PlannedRun, write_plan
from ddp_byz.studies.render import figures, formats, sections, tables
from ddp_byz.studies.results import read_runs


class Study:
    """A sweep's folder with made-up results."""

    def __init__(self, out):
        self.out, self.runs = out, []

    def plan(self, refusal=None, **settings):
        folder = self.out / "runs" / f"run{len(self.runs)}"
        self.runs.append(PlannedRun(Config.of(**settings), folder, refusal))
        write_plan(Plan(self.runs, meanings={}), self.out)
        return self.runs[-1]

    def add(self, *curve, diverged=False, summary=None, **settings):
        planned = self.plan(**settings)
        folder = planned.folder
        folder.mkdir(parents=True)
        summary = {
            "status": "diverged" if diverged else "finished",
            "steps": 10 * len(curve),
            "accuracy": 0.0 if diverged else curve[-1],
            **(summary or {}),
        }
        counts = {key: value for key, value in summary.items() if key.endswith("_removed")}
        lines = [{"step": 10 * i, "accuracy": value} | counts for i, value in enumerate(curve, 1)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (folder / "summary.json").write_text(json.dumps(summary))
        (folder / "config.yaml").write_text(dump_config(planned.config), encoding="utf-8")

    def sections(self, last=1):
        return sections.split(read_runs(self.out, last))


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path)


def test_cells_hold_the_mean_and_the_sample_deviation(study):
    for seed, accuracy in enumerate([0.90, 0.92, 0.97]):
        study.add(accuracy, gar="krum", attack="ipm", seed=seed)
    study.add(0.5, gar="krum")
    table = tables.accuracy(*study.sections())
    assert table.header == ["rule", "none", "ipm"]
    assert table.rows == [["krum", "50.0", "93.0 ± 3.6"]]


def test_a_rule_loses_against_its_own_clean_run(study):
    for gar, accuracies in {"mean": (0.99, 0.1, 0.98), "krum": (0.95, 0.96, 0.94)}.items():
        for attack, accuracy in zip(("none", "ipm", "seesaw"), accuracies, strict=True):
            study.add(accuracy, gar=gar, attack=attack)
    assert tables.worst_cases(*study.sections()).rows == [
        ["krum", "95.0", "94.0", "seesaw", "1.0"],
        ["mean", "99.0", "10.0", "ipm", "89.0"],
    ]


def test_a_backdoor_shows_beside_the_worst_case_that_hides_it(study):
    study.add(0.9, attack="ipm")
    study.add(0.95, attack="backdoor", summary={"backdoor_success": 0.4})
    study.add(0.95, attack="backdoor:boost=2", summary={"backdoor_success": 0.8})
    table = tables.worst_cases(*study.sections())
    assert table.header == ["rule", "worst case", "under", "backdoor success"]
    assert table.rows == [["mean", "90.0", "ipm", "80.0"]]


def test_a_diverged_run_counts_as_zero_in_tables_and_curves(study):
    study.add(0.6, 0.7, 0.8, attack="ipm", seed=0)
    study.add(0.4, diverged=True, attack="ipm", seed=1)
    study.add(0.4, diverged=True, attack="nan")
    [section] = study.sections(last=2)
    assert tables.accuracy(section).rows == [["mean", "37.5 ± 53.0†", "0.0†"]]
    panels = figures.curves_by_attack(section, "accuracy").axes
    assert list(panels[0].lines[0].get_ydata()) == pytest.approx([50, 35, 40])
    assert list(panels[1].lines[0].get_ydata()) == pytest.approx([40, 0, 0])


def test_cells_without_a_result_say_why(study):
    study.add(0.9, gar="krum", attack="alie", seed=0)
    study.add(0.8, gar="krum", attack="mimic")
    study.plan(gar="krum", attack="alie", seed=1)
    study.plan(gar="median", attack="alie").record_failure("Out of\nmemory", "trace")
    study.plan(gar="median", attack="mimic")
    study.plan("needs n >= 4f+3", gar="bulyan", attack="alie")
    cut_short = study.plan(gar="faba", attack="alie").folder
    cut_short.mkdir()
    (cut_short / "metrics.jsonl").write_text('{"step": 10, "lo')
    [section] = study.sections()
    assert tables.accuracy(section).rows == [
        ["krum", "90.0*", "80.0"],
        ["median", "failed", "missing"],
        ["bulyan", "n/a", ""],
        ["faba", "unfinished", ""],
    ]
    assert tables.worst_cases(section).rows == [["krum", "80.0*", "mimic"]]
    assert tables.problems(section.runs).rows == [
        ["failed", "Out of memory", "1"],
        ["missing", "", "2"],
        ["not applicable", "needs n >= 4f+3", "1"],
        ["unfinished", "", "1"],
    ]


def test_other_settings_are_never_averaged_together(study):
    study.add(0.9, partition="iid", lr=0.1, device="cpu", seed=0)
    study.add(0.7, partition="iid", lr=0.1, device="cuda", seed=1)
    study.add(0.5, partition="sorted", lr=0.1)
    study.add(0.3, partition="sorted", lr=0.2)
    assert {s.title: tables.accuracy(s).rows[0][1] for s in study.sections()} == {
        "partition iid, lr 0.1": "80.0 ± 14.1",
        "partition sorted, lr 0.1": "50.0",
        "partition sorted, lr 0.2": "30.0",
    }


def test_last_averages_evaluations_and_refuses_too_many(study):
    study.add(0.1, 0.5, 0.6, 1.0)
    assert tables.accuracy(*study.sections(last=3)).rows == [["mean", "70.0"]]
    with pytest.raises(InputError, match="--last 5 is more than the 4 evaluations"):
        study.sections(last=5)


def test_removals_show_both_kinds_and_attackers_who_stay(study):
    outcomes = {"belief": [(30, 0, 4), (30, 0, 6), (30, 0, 9)]}
    outcomes["bayesian"] = [(30, 17, 3), (29, 22, None), (30, 20, 5)]
    for defense, results in outcomes.items():
        for seed, (caught, honest, last) in enumerate(results):
            summary = {"attackers_removed": caught, "honest_removed": honest}
            summary |= {"last_attacker_round": last, "backdoor_success": 0.02, "removals": []}
            settings = {"mode": "hierarchical", "attack": "backdoor", "defense": defense}
            study.add(0.9, summary=summary, seed=seed, **settings)
    [section] = study.sections()
    assert [row[1:6] for row in tables.removals(section.runs).rows] == [
        ["belief", "3", "30 of 30", "0", "6 (4 to 9)"],
        ["bayesian", "3", "29.7 (29 to 30) of 30", "19.7 (17 to 22)", "5 (3 to never)"],
    ]
    assert tables.removals(section.runs).rows[0][6:] == ["90.0 ± 0.0", "2.0 ± 0.0"]
    caught, honest = dict(figures.draw(section))["removals"].axes
    assert [line.get_ydata()[0] for line in caught.lines] == pytest.approx([30, 89 / 3])
    assert [line.get_ydata()[0] for line in honest.lines] == pytest.approx([0, 59 / 3])


def test_a_wide_table_is_cut_into_blocks_that_repeat_the_names():
    header = ["rule", *(f"attack{i}" for i in range(22))]
    table = tables.ReportTable("", header, [["krum", *(f"{i}.0 ± 0.1" for i in range(22))]])
    blocks = list(table.blocks(80))
    assert [name for block in blocks for name in block.header[1:]] == header[1:]
    assert [len(block.header) for block in blocks] == [7, 6, 6, 6, 2]
    assert {block.rows[0][0] for block in blocks} == {"krum"}


def test_many_rules_get_a_panel_each_from_the_best_down(study):
    for i in range(11):
        study.add(0.9, gar=f"rule{i}", attack="alie")
        study.add(i / 20, gar=f"rule{i}", attack="ipm")
    with matplotlib.rc_context(figures.STYLE):
        drawn = dict(figures.draw(*study.sections()))
    titles = [axes.get_title() for axes in drawn["accuracy"].axes]
    assert titles == [f"rule{i}\nworst: ipm" for i in reversed(range(11))]
    assert [text.get_text() for text in drawn["heat-map"].axes[0].texts[:2]] == ["90.0", "50.0"]


def test_latex_and_markdown_keep_names_as_text():
    table = tables.ReportTable("50%", ["rule", "a_b"], [[r"[x]$\y|_z_&<i>", "1.0 ± 0.2†"]])
    row = r"{[}x{]}\$\textbackslash{}y\textbar{}\_z\_\&\textless{}i\textgreater{} & "
    assert row + r"1.0 $\pm$ 0.2\dag{} \\" in formats.latex(table).splitlines()
    assert r"\caption{50\%. \dag{} includes diverged" in formats.latex(table)
    assert formats.markdown(table).splitlines()[2:5] == [
        "| rule | a_b |",
        "| --- | --: |",
        r"| \[x\]\$\\y\|\_z\_\&\<i\> | 1.0 ± 0.2† |",
    ]


def test_the_command_writes_everything_and_names_stay_text(study, capsys):
    names = [r"my.$\oops$", "my.<script>[bold]", "=my.rule()"]
    for name in names:
        study.add(0.5, 0.9, gar=name)
        study.add(0.4, 0.8, gar=name, attack="ipm")
    report.main([str(study.out)])

    assert re.search(r"my\.<script>\[bold\] +90\.0 +80\.0 +ipm +10\.0", capsys.readouterr().out)
    with (study.out / "results.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["gar"], row["accuracy"]) for row in rows[-2:]] == [
        ("'=my.rule()", "0.9"),
        ("'=my.rule()", "0.8"),
    ]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((study.out / "report.html").read_text(encoding="utf-8"))
    assert set(names) <= set(texts)
    assert "script" not in dict(tags)
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert [source[:27] for source in sources] == ["data:image/png;base64,iVBOR"] * 2
    written = {path.name for path in (study.out / "figures").iterdir()}
    assert written == {"accuracy.png", "accuracy.pdf", "heat-map.png", "heat-map.pdf"}


def test_a_folder_without_a_plan_is_searched_for_runs(study):
    study.add(0.9, seed=0)
    study.add(0.7, seed=1)
    [section] = sections.split(read_runs(study.out / "runs"))
    assert tables.accuracy(section).rows == [["mean", "80.0 ± 14.1"]]


def test_a_sweep_with_no_result_yet_is_reported(study, capsys):
    study.plan(mode="hierarchical", attack="noise")
    report.main([str(study.out)])
    assert "Runs: 1 missing." in capsys.readouterr().out


def test_bad_folders_are_named(study, capsys):
    with pytest.raises(SystemExit, match="2"):
        report.main([str(study.out)])
    assert f"There are no runs in {study.out}" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["summary.json", "metrics.jsonl"])
@pytest.mark.parametrize("damage", ["", '{"step": 10, "acc', "{}", "[]", "null", "\0" * 50])
def test_a_damaged_run_is_named_and_the_others_are_reported(study, file, damage):
    study.add(0.9, seed=0)
    study.add(0.5, seed=1)
    (study.runs[1].folder / file).write_text(damage)
    for folder in study.out, study.out / "runs":
        whole, damaged = runs = read_runs(folder)
        assert (whole.status, damaged.status) == ("finished", "damaged")
        assert str(study.runs[1].folder / file) in damaged.cause
        assert tables.accuracy(*sections.split(runs)).rows == [["mean", "90.0*"]]


def test_a_mean_over_versions_is_marked(study):
    for seed, version in enumerate(["0.1.1", "0.2.0"]):
        study.add(0.9, seed=seed, summary={"versions": {"ddp_byz": version}})
    table = tables.accuracy(*study.sections())
    assert table.rows == [["mean", "90.0 ± 0.0‡"]]
    assert "different versions" in table.legend[0]
