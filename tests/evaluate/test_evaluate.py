import json
import os
import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
import yaml

import quadmix
from benchmarks.plain import evaluation as plain
from quadmix import build_valset
from quadmix.config.presets import Shape
from quadmix.errors import QuadmixError
from quadmix.evaluate import jobs
from quadmix.evaluate.answers import Answers, encode
from quadmix.evaluate.models import describe_model
from quadmix.evaluate.summary import summarise
from quadmix.evaluate.tasks import Task, tasks_of_bundle, tasks_of_set
from quadmix.execution import open_executor
from quadmix.io.storage import read_json, write_json
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.valset.load import load_uncapped, load_valset
from tests.terminal import printed
from tests.valset.samples import write_jsonl, zipped
from tests.valset.test_score import save_model

WORDS = ["lamp", "broke", "so", "the", "room", "went", "dark", "dog", "cat", "barked", "1", "10", "100"]
ENTRIES = {  # label: file, type, shots, delimiter, baseline
    "pick_zeroshot": ("pick", "multiple_choice", 0, " ", 25),
    "pick": ("pick", "multiple_choice", 3, "\nAnswer: ", 62),
    "twins": ("twins", "schema", 1, " ", 50),
    "finish": ("finish", "language_modeling", 2, " ", 0),
}


class InProcess:
    """An executor that counts its jobs, and can fail after some."""

    def __init__(self, limit=None):
        self.done, self.limit = 0, limit

    def map_models(self, function, todo, device):
        for job in todo:
            if self.done == self.limit:
                raise KeyboardInterrupt
            self.done += 1
            yield function(job)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(jobs, "keep_freed_memory", lambda: None)
    monkeypatch.setattr("quadmix.api.eval.open_executor", lambda *_: nullcontext(InProcess()))


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<pad>", "<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator([" " + " ".join(WORDS[:-2]), "Answer"], trainer)
    made.save(str((folder := tmp_path_factory.mktemp("vocabulary")) / "tokenizer.json"))
    return folder, made


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder, lottery = tmp_path_factory.mktemp("bundle"), random.Random(0)

    def text(most):
        return " ".join(lottery.choices(WORDS, k=lottery.randint(1, most)))

    rows = {
        "pick": [{"query": text(12), "choices": [text(3) for _ in range(2 + n % 3)], "gold": n % 2} for n in range(12)]
        + [{"query": "so ", "choices": both, "gold": 1} for both in (["1", "10"], ["10", "1"], ["dog", "dog"])],
        "twins": [
            {"context_options": [f"cat {text(5)}", f"dog {text(5)}"], "continuation": text(3), "gold": n % 2}
            for n in range(10)
        ],
        "finish": [
            {"context": f" {text(9)} ", "continuation": ("dog", "dog dog", "dog cat")[n % 3]} for n in range(12)
        ],
    }
    for name, made in rows.items():
        write_jsonl(folder / "eval_data" / f"{name}.jsonl", made)
    entries = [
        {"label": label, "dataset_uri": f"{file}.jsonl", "icl_task_type": kind, "num_fewshot": [shots]}
        | ({} if delimiter == " " else {"continuation_delimiter": delimiter})
        for label, (file, kind, shots, delimiter, _) in ENTRIES.items()
    ]
    (folder / "core.yaml").write_text(yaml.safe_dump({"icl_tasks": entries}))
    baselines = "".join(f"{label},{entry[-1]}\n" for label, entry in ENTRIES.items())
    (folder / "eval_meta_data.csv").write_text("Eval Task,Random baseline\n" + baselines)
    return folder


@pytest.fixture
def proxy(tmp_path, vocabulary):
    model = Llama(Shape(2, 16, 2, 32, 8, vocabulary=400))
    save_checkpoint(model, tmp_path / "proxy", str(vocabulary[0]))
    return describe_model(str(tmp_path / "proxy"), None)


def run_on(folder, sets, vocabulary, **settings):
    """As much of a run's folder as names its targets and their held-out items."""
    options = {"eval_bundle": settings.get("eval_bundle"), "columns": settings.get("val_column")}
    whole = load_uncapped(sets, tokenizer=str(vocabulary[0]), **options)
    write_json(folder / "held_out_ids.json", whole.item_id[whole.held_out].tolist())
    write_json(folder / "run.json", {"quadmix_run": 2, "settings": {"val_set": list(map(str, sets))} | settings})
    return folder


@pytest.mark.parametrize(
    ("kind", "context", "cap"),
    [("gpt2", 40, None), ("llama", 512, 6), ("phi", 512, 6), ("cohere", 512, 6), ("proxy", None, 6)],
)
def test_answers_equal_the_plain_loops(tmp_path, bundle, vocabulary, proxy, kind, context, cap):
    if kind == "proxy":
        folder, model = proxy.name, transformers.AutoModelForCausalLM.from_pretrained(proxy.name)
    else:
        folder = shutil.copytree(vocabulary[0], tmp_path / "model")
        settings = {"max_position_embeddings": context, "num_key_value_heads": 1, "intermediate_size": 50}
        model = save_model(folder, kind, **settings)
        with torch.no_grad():  # so that some completions are right
            model.lm_head.weight[vocabulary[1].token_to_id("Ġdog")] *= 12
        model.save_pretrained(folder)
    tasks, plain_tasks = tasks_of_bundle(bundle, cap=cap), plain.read_tasks(bundle, cap)
    [found] = jobs.answer_tasks([describe_model(str(folder), None)], tasks, InProcess(), "cpu")
    accuracies = []
    for task, answers in zip(plain_tasks, found, strict=True):
        expected = [plain.answer(model, vocabulary[1], task, index, context) for index in range(len(task.rows))]
        for index, answer in enumerate(expected):
            np.testing.assert_allclose(answers.losses[index, : len(answer.losses)], answer.losses, atol=2e-4)
        assert answers.correct.tolist() == [answer.correct for answer in expected]
        accuracies.append(np.mean([answer.correct for answer in expected]))
    assert summarise(tasks, found).overall.centered.value == pytest.approx(plain.core(plain_tasks, accuracies))
    assert kind != "gpt2" or 0 < accuracies[-1] < 1


def test_the_real_bundles_prompts_equal_the_plain_loops(shared_data, tokenizer):
    bundle, names = shared_data / "eval_bundle", ["jeopardy", "winograd", "agi_eval_lsat_ar", "bigbench_operators"]
    reference = tokenizers.Tokenizer.from_file(str(tokenizer.path))
    expected = {task.label: task for task in plain.read_tasks(bundle, 12)}
    for task in tasks_of_bundle(bundle, names, 12):
        found = [(tokens.tolist(), scored) for tokens, scored in encode(task.questions, tokenizer, [0], 512)]
        assert found == [each for n in range(12) for each in plain.sequences(expected[task.name], n, reference, 512)]


def test_ids_are_the_sets_and_keep_the_whole_tasks_examples(tmp_path, bundle, vocabulary):
    valset = load_valset(bundle, tokenizer=str(vocabulary[0]))
    held_out = set(valset.item_id[valset.held_out])
    (tmp_path / "bundle.zip").write_bytes(zipped(bundle))
    whole, part = tasks_of_bundle(bundle), tasks_of_bundle(tmp_path / "bundle.zip", ids=held_out)
    assert {name for task in part for name in task.ids} == held_out and part[0].ids == part[1].ids
    for full, task in zip(whole, part, strict=True):
        assert task.questions == [full.questions[full.ids.index(name)] for name in task.ids]
    assert [task.ids for task in tasks_of_bundle(bundle, cap=1, ids=held_out)] == [task.ids[:1] for task in part]
    assert len(tasks_of_bundle(bundle, ["pick"], cap=1)[0].questions[0].examples) == 3


@pytest.mark.parametrize("saved", [False, True])
def test_the_users_own_items_are_asked_without_examples(tmp_path, vocabulary, proxy, saved):
    choices = ["dog barked", "cat", "the room went dark"]
    rows = [
        {"task": "a", "query": "lamp broke so", "choices": choices, "gold": 2},
        {"task": "a", "query": "so", "choices": ["dog", "dog"], "gold": 0},
        {"task": "a", "query": "the", "choices": ["1", "10"], "gold": 0},
        {"task": "b", "context": "the dog", "continuation": "barked so"},
        {"task": "c", "text": "the room went dark"},
    ]
    path, options = write_jsonl(tmp_path / "mine.jsonl", rows), {"tokenizer": str(vocabulary[0])}
    path = build_valset(path, output_dir=tmp_path / "out", **options)["path"] if saved else path
    tasks = tasks_of_set(load_valset(path, **options))
    assert [(task.name, task.baseline) for task in tasks] == [("a", pytest.approx(4 / 9)), ("b", 0)]
    [[picked, completed]] = jobs.answer_tasks([proxy], tasks, InProcess(), "cpu")

    model = transformers.AutoModelForCausalLM.from_pretrained(proxy.name)
    task = plain.Task("a", "multiple_choice", 0, " ", 0, rows)
    losses = np.array(plain.answer(model, vocabulary[1], task, 0, None).losses)
    chances = np.exp(-losses * [2, 1, 4])
    assert picked.losses[0] == pytest.approx(losses, abs=1e-4)
    assert picked.margin[0] == pytest.approx(losses[:2].mean() - losses[2], abs=1e-4)
    assert picked.share[0] == pytest.approx(chances[2] / chances.sum(), rel=1e-3)
    assert (picked.correct[1], picked.share[1]) == (0, 0.5) and np.isfinite(picked.margin).all()
    [loss] = plain.answer(model, vocabulary[1], task._replace(kind="language_modeling"), 3, None).losses
    assert completed.share[0] == pytest.approx(np.exp(-2 * loss), rel=1e-3) and np.isnan(completed.margin[0])


def test_an_evaluation_resumes_and_follows_the_model(monkeypatch, bundle, proxy):
    monkeypatch.setitem(jobs._JOB_CHARACTERS, "cpu", (400, 400))
    tasks, rest, again = tasks_of_bundle(bundle), InProcess(), InProcess()
    with pytest.raises(KeyboardInterrupt):
        jobs.answer_tasks([proxy], tasks, InProcess(limit=3), "cpu")
    resumed = jobs.answer_tasks([proxy, proxy], tasks, rest, "cpu")
    jobs.answer_tasks([proxy], tasks[1:], InProcess(limit=0), "cpu")
    os.utime(f"{proxy.name}/model.safetensors", (0, 0))
    np.testing.assert_equal(jobs.answer_tasks([proxy], tasks, again, "cpu")[0], resumed[1])
    assert again.done == rest.done + 3 > len(tasks)


def test_worker_processes_give_the_same_answers(monkeypatch, tmp_path, bundle, proxy):
    tasks = tasks_of_bundle(bundle, cap=5)
    [expected] = jobs.answer_tasks([proxy], tasks, InProcess(), "cpu")
    monkeypatch.setenv("QUADMIX_CACHE", str(tmp_path / "other"))
    with open_executor(1) as executor:
        [found] = jobs.answer_tasks([proxy], tasks, executor, "cpu")
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.losses, theirs.losses, atol=1e-5)


def test_errors_go_by_passage_and_differences_are_paired():
    lottery = np.random.default_rng(0)
    ours, theirs = (lottery.random((2, 40)) < 0.6).astype(float)
    task = Task("a", 0.25, [None] * 80, [], np.arange(80, dtype=np.uint64) // 2)  # each question is there twice

    def answers(correct):
        return Answers(correct.repeat(2), np.full(80, np.nan), correct.repeat(2), None)

    alone = summarise([task], [answers(ours)]).tasks["a"]
    assert alone.accuracy == pytest.approx((ours.mean(), ours.std(ddof=1) / 40**0.5))
    assert alone.centered == pytest.approx(((ours.mean() - 0.25) / 0.75, alone.accuracy.standard_error / 0.75))
    assert np.isnan(alone.margin).all()
    assert summarise([task, task], [answers(ours)] * 2).overall.centered == pytest.approx(alone.centered)
    gaps = (ours - theirs) / 0.75
    paired = summarise([task], [answers(ours)], [answers(theirs)]).overall.centered
    assert paired == pytest.approx((gaps.mean(), gaps.std(ddof=1) / 40**0.5))


def test_the_command_compares_models_on_held_out_items(tmp_path, bundle, vocabulary, proxy):
    other = shutil.copytree(vocabulary[0], tmp_path / "other")
    save_model(other, "gpt2")
    mine = write_jsonl(tmp_path / "mine.jsonl", [{"context": "the dog", "continuation": "barked"}])
    result = quadmix.eval([proxy.name, other], val_set=["core", mine], eval_bundle=bundle)
    assert list(result.tasks) == [*ENTRIES, "mine"] and result.tasks["finish"].margin is None
    assert result.core == pytest.approx(np.mean([task.centered for task in result.tasks.values()]))
    assert result.differences[0].core == pytest.approx(result.models[1].core - result.core)
    assert "Centred" in result._repr_html_() and json.dumps(result, allow_nan=False)

    run = run_on(tmp_path / "run", [bundle], vocabulary)
    part = quadmix.eval(other, val_set=bundle, part="held-out", task="pick")
    assert part == quadmix.eval(other, held_out_of=run, task="pick")
    assert 0 < part.questions < result.tasks["pick"].questions
    assert quadmix.eval(other, val_set=bundle, num_samples_per_task=2).questions == 2 * len(ENTRIES)
    with pytest.raises(QuadmixError, match="no task 'pik'"):
        quadmix.eval(other, val_set=bundle, task="pik")


def test_a_runs_joined_targets_are_found_with_their_columns(tmp_path, bundle, vocabulary, proxy):
    rows = [{"problem": f"lamp {n} so ", "solution": f"dog {n}"} for n in range(20)]
    mine = write_jsonl(tmp_path / "pick.jsonl", rows)  # the bundle has a task of this name, and one named twins
    twins = write_jsonl(tmp_path / "twins.jsonl", [{"problem": f"cat {n}", "solution": "dark"} for n in range(10)])
    columns = {"context": "problem", "continuation": "solution"}
    run = run_on(tmp_path / "run", ["core", mine, twins], vocabulary, eval_bundle=str(bundle), val_column=columns)
    ids = read_json(run / "held_out_ids.json")

    def count(prefix):
        return sum(name.startswith(prefix) for name in ids)

    result = json.loads(printed(["eval", proxy.name, "--held-out-of", str(run), "--json"]))
    assert {name: task["questions"] for name, task in result["tasks"].items()} == {
        "pick_zeroshot": count("pick_zeroshot/"),
        "1:pick": count("pick_zeroshot/"),
        "1:twins": count("core:twins/"),
        "finish": count("finish/"),
        "2:pick": 4,
        "3:twins": 2,
    }
    assert result["core"] == pytest.approx(np.mean([task["centered"] for task in result["tasks"].values()]))
    scores = quadmix.score(proxy.name, held_out_of=run, device="cpu")
    assert (scores.part, scores.documents) == ("held-out", len(ids))

    write_jsonl(mine, rows[::-1])
    with pytest.raises(QuadmixError, match="rows have changed"):
        quadmix.eval(proxy.name, held_out_of=run)
    mine.unlink()
    with pytest.raises(QuadmixError, match=r"pick\.jsonl is not there"):
        quadmix.eval(proxy.name, held_out_of=run)


def test_a_version_1_run_gives_its_held_out_items(tmp_path):
    home = shutil.copytree(Path(__file__).parents[1] / "experiment" / "version1", tmp_path / "example")
    description = home / "run" / "run.json"
    description.write_text(description.read_text().replace("/example", home.as_posix()))
    options = {"tokenizer": str(home / "tokenizer.json")}
    path = build_valset(held_out_of=home / "run", output_dir=tmp_path / "out", **options).path
    assert Path(path).name == "target_held_out.valset"
    assert sorted(load_valset(path, **options).ids()) == sorted(read_json(home / "run" / "held_out_ids.json"))


def test_an_exported_bundle_has_the_held_out_rows_and_runs_in_the_plain_loop(tmp_path, bundle, vocabulary, proxy):
    questions = [{"query": f"lamp {n} so", "choices": ["dog", "cat", "the room"], "gold": n % 3} for n in range(10)]
    mine = write_jsonl(tmp_path / "mine.jsonl", questions)
    ends = write_jsonl(tmp_path / "ends.jsonl", [{"context": f"cat {n}\n", "continuation": "dog"} for n in range(10)])
    run = run_on(tmp_path / "run", [bundle, mine, ends], vocabulary)
    options = {"format": "bundle", "output_dir": tmp_path / "out", "tokenizer": str(vocabulary[0])}
    exported = Path(build_valset(held_out_of=run, **options).path)
    ids, source = read_json(run / "held_out_ids.json"), {task.label: task for task in plain.read_tasks(bundle)}
    model, result = (
        transformers.AutoModelForCausalLM.from_pretrained(proxy.name),
        quadmix.eval(proxy.name, val_set=exported),
    )
    tasks = plain.read_tasks(exported)
    assert [task.label for task in tasks] == [*ENTRIES, "mine", "ends"]
    for task in tasks:
        answers = [plain.answer(model, vocabulary[1], task, index, None) for index in range(len(task.rows))]
        assert result.tasks[task.label].accuracy == pytest.approx(np.mean([answer.correct for answer in answers]))
    for task in tasks[: len(ENTRIES)]:
        whole, name = source[task.label], "pick_zeroshot" if task.label == "pick" else task.label
        lines = (bundle / "eval_data" / f"{ENTRIES[task.label][0]}.jsonl").read_text().splitlines()
        kept = [line for number, line in enumerate(lines, 1) if f"{name}/{number}" in ids]
        assert (exported / "eval_data" / f"{name}.jsonl").read_text().splitlines() == kept
        assert task[:5] == whole._replace(shots=min(whole.shots, len(kept) - 1))[:5]
    assert tasks[1].shots < source["pick"].shots
    direct = quadmix.eval(proxy.name, held_out_of=run)
    assert [direct.tasks[name].share for name in ("mine", "ends")] == pytest.approx(
        [result.tasks[name].share for name in ("mine", "ends")]
    )


def test_an_export_replaces_only_an_earlier_export(tmp_path, bundle, vocabulary):
    options = {"format": ["bundle", "valset"], "output_dir": tmp_path, "tokenizer": str(vocabulary[0])}
    exported = Path(build_valset("core", eval_bundle=bundle, **options).path)
    assert plain.read_tasks(exported) == plain.read_tasks(bundle)
    result = build_valset("core", eval_bundle=bundle, part="held-out", num_samples_per_task=2, **options)
    assert (Path(result.path).name, result.documents, result.held_out) == ("core_held_out_bundle", 6, 6)
    build_valset("core", eval_bundle=bundle, num_samples_per_task=4, **options)
    assert {len(task.rows) for task in plain.read_tasks(exported)} == {4}
    with pytest.raises(QuadmixError, match="is the input"):
        build_valset("core", eval_bundle=exported, **options)
    (exported / "core.yaml").write_text("mine")
    with pytest.raises(QuadmixError, match="has been changed"):
        build_valset("core", eval_bundle=bundle, **options)


def test_mistakes_are_refused_with_their_cause(tmp_path, bundle, proxy):
    with pytest.raises(QuadmixError, match="no task 'pik'"):
        tasks_of_bundle(bundle, ["pik"])
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "the dog barked"}])
    with pytest.raises(QuadmixError, match="quadmix score"):
        quadmix.eval(proxy.name, val_set=texts)
    broken = shutil.copytree(bundle, tmp_path / "broken")
    (broken / "eval_data/pick.jsonl").write_text(json.dumps({"query": "so", "choices": ["a", "b"], "gold": "B"}))
    with pytest.raises(QuadmixError, match=r"row 1: it needs .* gold counted from 0"):
        tasks_of_bundle(broken)
    (broken / "eval_meta_data.csv").write_text("Eval Task,Random baseline\npick,100\n")
    with pytest.raises(QuadmixError, match="in percent"):
        tasks_of_bundle(broken)
