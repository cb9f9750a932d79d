import subprocess
import sys

import numpy as np
import pytest

from quadmix.errors import QuadmixError
from quadmix.mixtures.tables import read_candidates, read_runs
from tests.corpus.samples import save

MIXTURES = "run,web,code\na,0.25,0.75\nb,0.5,0.5\nc,1,0\n"
LOSSES = "run,qa,math\nc,3.5,6\na,1.5,4\nb,2.5,5\n"
SHARES, VALUES = [[0.25, 0.75], [0.5, 0.5], [1, 0]], [[1.5, 4], [2.5, 5], [3.5, 6]]


@pytest.fixture
def read(tmp_path):
    def read(mixtures=MIXTURES, losses=LOSSES, predict=None):
        for name, text in (("m.csv", mixtures), ("l.csv", losses), ("p.csv", predict or "")):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        notes = []
        runs = read_runs(tmp_path / "m.csv", tmp_path / "l.csv", notes)
        return (runs if predict is None else read_candidates(tmp_path / "p.csv", runs, notes)), " ".join(notes)

    return read


SAVED_AS = {
    "clean": lambda text: text,
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "title": lambda text: "Swarm 3, March\n\n" + text,
    "wide title": lambda text: "Swarm 3, March, final\n" + text,
    "export details": lambda text: "Name,Swarm 3\nExported,Monday\n\n" + text,
    "padded title": lambda text: "Swarm 3,,\n,,\n" + text,
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "trailing separators": lambda text: text.replace("\n", ",\n"),
    "spaces": lambda text: text.replace(",", " , "),
    "other id name": lambda text: text.replace("run", "Run ID"),
    "remark": lambda text: text + "\nExported on Monday\n",
    "appended to itself": lambda text: text + text,
}


@pytest.mark.parametrize("change", SAVED_AS.values(), ids=SAVED_AS)
def test_tables_as_people_save_them(read, change):
    for tables in ((change(MIXTURES), LOSSES), (MIXTURES, change(LOSSES))):
        runs, notes = read(*tables)
        assert (runs.ids, runs.domains, runs.tasks) == (["a", "b", "c"], ["web", "code"], ["qa", "math"])
        assert (runs.shares.tolist(), runs.losses.tolist(), notes) == (SHARES, VALUES, "")


@pytest.mark.parametrize(
    "mixtures",
    [
        "run,web,code\na,25%,75%\nb,50 %,50 %\nc,100%,0%\n",
        "run,web,code\nA,25,75\nB,50,50\nC,100,\n",
        'web,code,run\n"0,25","0,75",a\n"0,5","0,5",b\n1,0,c\n',
    ],
)
def test_other_ways_to_write_shares(read, mixtures):
    runs, _ = read(mixtures)
    assert (runs.shares.tolist(), runs.losses.tolist()) == (SHARES, VALUES)


def test_three_decimals_after_a_comma_are_no_thousands_beside_semicolons(read):
    runs, _ = read(losses="run;qa\na;1,125\nb;2,250\nc;3,500\n")
    assert runs.losses.tolist() == [[1.125], [2.25], [3.5]]


def test_olmix_tables_are_joined_by_run_and_not_by_their_row_numbers(read):
    runs, notes = read(
        ",run,name,index,web,code\n0,a,x,0,0.25,0.75\n1,b,y,1,0.5,0.5\n2,c,z,2,1,0\n",
        "Unnamed: 0,run_id,name,index,qa,math\n0,c,z,0,3.5,6\n1,a,x,1,1.5,4\n2,b,y,2,2.5,5\n",
    )
    assert (runs.id_column, runs.tasks, runs.losses.tolist(), notes) == ("run", ["qa", "math"], VALUES, "")


@pytest.mark.parametrize(
    ("ours", "theirs"), [(("007", "8", "9"), ("7", "8.0", "9")), (("x", "X", "01"), ("x", "X", "01"))]
)
def test_ids_match_loosely_only_where_that_is_safe(read, ours, theirs):
    runs, _ = read(
        "trial,web,code\n{},0.25,0.75\n{},0.5,0.5\n{},1,0\n".format(*ours),
        "trial,qa,math\n{2},3.5,6\n{0},1.5,4\n{1},2.5,5\n".format(*theirs),
    )
    assert (runs.ids, runs.losses.tolist()) == (list(ours), VALUES)


def test_what_is_left_out_is_named(read):
    runs, notes = read(
        MIXTURES + "d,0,1\ne,0.1,0.9\nf,0.2,0.8\n",
        "run,qa,rare,state,math\na,1,1,ok,4\nb,2,,ok,5\nc,3,N/A,ok,6\nd,4,nan,ok,inf\ne,,,bad,\ng,1,1,ok,1\n",
    )
    assert (runs.ids, runs.tasks) == (["a", "b", "c", "d"], ["qa", "math"])
    assert np.isnan(runs.losses).tolist() == [[False, False]] * 3 + [[False, True]]
    for named in ("only in m.csv: 'f'", "only in l.csv: 'g'", "'rare'", "'state'", "'d', 'e'"):
        assert named in notes


@pytest.mark.parametrize(
    ("mixtures", "losses", "cause"),
    [
        ("", LOSSES, "m.csv holds no table"),
        ("run,web,code\n", LOSSES, "m.csv holds no table"),
        (MIXTURES.encode("utf-16"), LOSSES, "m.csv.*UTF-8"),
        (LOSSES, MIXTURES, "m.csv, line 2: the shares add up to 9.5"),
        (MIXTURES + "d,-0.5,1.5\n", LOSSES, "line 5.*negative"),
        (MIXTURES + "d,0,5,0,5\n", LOSSES, "line 5 has 5 cells"),
        (MIXTURES, LOSSES + "d,1\n", "line 5 has 2 cells"),
        (MIXTURES, LOSSES + "a,9,9\n", "l.csv gives run 'a' different values on lines 3 and 5"),
        (MIXTURES, LOSSES + ",9,9\n", "line 5, has no run id"),
        (MIXTURES, LOSSES.replace("2.5", "2.5x"), "line 4: '2.5x' in 'qa'"),
        (MIXTURES, LOSSES.replace("2.5", '"1,234"'), "line 4: '1,234'"),
        (MIXTURES, 'run,qa,math\na,"1,234",4\nb,987,5\nc,950,6\n', "line 2: '1,234' in 'qa'"),
        (MIXTURES, "run;qa;math\na;1.234,5;4\nb;1.235,5;5\nc;1.236,5;6\n", "line 2: '1.234,5' in 'qa'"),
        (MIXTURES, LOSSES + 'd,1,"2', "line 5 has a quoted cell"),
        (MIXTURES, LOSSES.replace(".5", ".5 nats"), "line 2: '3.5 nats' in 'qa'"),
        (MIXTURES, LOSSES.replace("math", "qa"), "two columns named 'qa'"),
        (MIXTURES, "run,qa\nx,1\ny,2\n", "No run id is in both"),
        (MIXTURES, "run,qa\na,1\nb,2\n", "at least 3 different mixtures"),
        ("web,code\n0,1\n1,0\n.5,.5\n", "qa,math\n1,2\n3,4\n5,6\n", "share no id column"),
        (",web,code\n0,0,1\n1,1,0\n2,.5,.5\n", ",qa\n0,1\n1,3\n2,5\n", "never joined by their order"),
    ],
)
def test_bad_tables_name_the_cause(read, mixtures, losses, cause):
    with pytest.raises(QuadmixError, match=cause):
        read(mixtures, losses)


@pytest.mark.parametrize(
    ("predict", "id_column", "ids"),
    [
        ("Code,WEB,run\n0.9,0.1,x\n", "run", ["x"]),
        ("candidate,code,web,books\n7,0.9,0.1,0\n", "candidate", ["7"]),
        ("code,web\n0.9,0.1\n", "run", ["1"]),
    ],
)
def test_candidates_are_matched_by_name(read, predict, id_column, ids):
    (name, found, shares), _ = read(predict=predict)
    assert (name, found, shares.tolist()) == (id_column, ids, [[0.1, 0.9]])


@pytest.mark.parametrize(
    ("predict", "cause"), [("run,web\nx,1\n", "no shares for 'code'"), ("run,web,code,art\nx,.5,.49,.01\n", "'art'")]
)
def test_candidates_with_other_domains_are_refused(read, predict, cause):
    with pytest.raises(QuadmixError, match=cause):
        read(predict=predict)


@pytest.mark.parametrize("name", ["l.parquet", "l.jsonl", "l.csv.gz", "l.txt"])
def test_a_table_of_runs_may_be_in_any_format(tmp_path, name):
    rows = [{"run": run, "qa": qa, "math": math} for run, (qa, math) in zip("abc", VALUES, strict=True)]
    runs = read_runs(save(tmp_path / "m.csv", MIXTURES), save(tmp_path / name, rows), [])
    assert (runs.ids, runs.tasks, runs.losses.tolist()) == (["a", "b", "c"], ["qa", "math"], VALUES)


def test_reading_a_csv_table_does_not_import_arrow(tmp_path):
    code = "import sys, quadmix; quadmix.fit(*sys.argv[1:]); sys.exit('pyarrow' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, save(tmp_path / "m.csv", MIXTURES), save(tmp_path / "l.csv", LOSSES)], check=True
    )
