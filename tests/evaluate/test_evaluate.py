import json
import os
import random
import shutil
from contextlib import nullcontext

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
from quadmix.proxy.checkpoint import save_checkpoint
from quadmix.proxy.model import Llama
from quadmix.valset.load import load_valset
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


def test_the_command_compares_models_on_held_out_items(monkeypatch, tmp_path, bundle, vocabulary, proxy):
    monkeypatch.setattr("quadmix.api.eval.open_executor", lambda *_: nullcontext(InProcess()))
    other = shutil.copytree(vocabulary[0], tmp_path / "other")
    save_model(other, "gpt2")
    mine = write_jsonl(tmp_path / "mine.jsonl", [{"context": "the dog", "continuation": "barked"}])
    result = quadmix.eval([proxy.name, other], val_set=["core", mine], eval_bundle=bundle)
    assert list(result.tasks) == [*ENTRIES, "mine"] and result.tasks["finish"].margin is None
    assert result.core == pytest.approx(np.mean([task.centered for task in result.tasks.values()]))
    assert result.differences[0].core == pytest.approx(result.models[1].core - result.core)
    assert "Centred" in result._repr_html_() and json.dumps(result, allow_nan=False)

    valset = load_valset(bundle, tokenizer=str(vocabulary[0]))
    (tmp_path / "held_out_ids.json").write_text(json.dumps(valset.held_out_ids))
    part = quadmix.eval(other, val_set=bundle, part="held-out", task="pick")
    assert part == quadmix.eval(other, val_set=bundle, held_out_of=tmp_path, task="pick")
    assert 0 < part.questions < result.tasks["pick"].questions
    assert quadmix.eval(other, val_set=bundle, num_samples_per_task=2).questions == 2 * len(ENTRIES)
    with pytest.raises(QuadmixError, match="no task 'pik'"):
        quadmix.eval(other, val_set=bundle, task="pik")


def test_mistakes_are_refused_with_their_cause(tmp_path, bundle, vocabulary):
    with pytest.raises(QuadmixError, match="no task 'pik'"):
        tasks_of_bundle(bundle, ["pik"])
    with pytest.raises(QuadmixError, match="no question"):
        tasks_of_bundle(bundle, ids=["other/1"])
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "the dog barked"}])
    with pytest.raises(QuadmixError, match="quadmix score"):
        tasks_of_set(load_valset(texts, tokenizer=str(vocabulary[0])))
    broken = shutil.copytree(bundle, tmp_path / "broken")
    (broken / "eval_data/pick.jsonl").write_text(json.dumps({"query": "so", "choices": ["a", "b"], "gold": "B"}))
    with pytest.raises(QuadmixError, match=r"row 1: it needs .* gold counted from 0"):
        tasks_of_bundle(broken)
    (broken / "eval_meta_data.csv").write_text("Eval Task,Random baseline\npick,100\n")
    with pytest.raises(QuadmixError, match="in percent"):
        tasks_of_bundle(broken)
