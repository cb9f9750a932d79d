import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.plain import overlap as plain
from quadmix.overlap.matching import hash_benchmark, load_hashes, ngram_hashes, overlapping, save_hashes
from tests.corpus.samples import WORDS, sentence

RUN = "one two three four five six seven eight nine ten eleven twelve thirteen"
FILLER = "The parish newsletter comes out on Fridays, and lists the week's walks, talks and lost umbrellas."


def overlaps(texts, avoid):
    return overlapping(pa.array(texts, pa.large_string()), hash_benchmark(avoid)).tolist()


def on_pages(texts, avoid):
    return overlaps([f"{FILLER}\n{text}\n{FILLER}" for text in texts], avoid)


def row(*texts):
    return "\x1f".join(texts)


def test_thirteen_words_match_whatever_their_case_and_punctuation():
    marks = (", ", "\n", "\xa0", "” “", "—", "，", "، ", " (", " * ", "। ")
    dressed = ["Before. " + RUN.upper().replace(" ", mark) + "!" for mark in marks]
    near = [RUN.removeprefix("one "), RUN.replace("six", "sax"), RUN + "th", ""]
    assert overlaps([RUN, *dressed, *near], [f"So {RUN}?"]) == [True] * 11 + [False] * 4
    assert overlaps([RUN[:30], RUN[30:]], [RUN]) == [False, False]


@pytest.mark.parametrize(
    "text",
    [
        "Buổi sáng những đứa trẻ đi học qua cây cầu gỗ cũ bắc ngang dòng suối nhỏ ở đầu làng",
        "ছেলেটি বড় বাড়ির পাশে দাঁড়িয়ে গান গায় আর তার বোন নদীর ধারে বসে বই পড়ে সন্ধ্যায়",
        "Die große Straße führt über die Brücke zu den ﬁnsteren Häusern, wo früher Müller wohnten",
        "Ο γέρος ψαράς βγήκε νωρίς στη θάλασσα και γύρισε το βράδυ με τις βάρκες γεμάτες",
        "아침마다 아이들은 낡은 나무 다리를 건너 마을 끝에 있는 작은 학교에 걸어서 함께 갑니다",
        "ｶﾞｯｺｳのまえで ３ にんのこどもがバスをまっていましたが、ぜんぜんきませんでした",
    ],
)
def test_both_sides_are_normalised_alike(text):
    forms = [text, text.upper(), "\xad".join(text), *(unicodedata.normalize(f, text) for f in ("NFC", "NFD", "NFKC"))]
    for form in forms:
        assert all(on_pages(forms, [form]))


def test_the_order_of_marks_does_not_matter_but_the_marks_do():
    def dressed(marks):
        return " ".join(word + marks for word in RUN.split())

    assert overlaps([dressed("\u0302\u0323"), dressed("\u0302"), RUN], [dressed("\u0323\u0302")]) == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("text", "commonplace"),
    [
        ("床前明月光，疑是地上霜。举头望明月，低头思故乡。", 12),
        ("เด็กชายคนหนึ่งเดินไปโรงเรียนทุกเช้าพร้อมกับสุนัขสีน้ำตาลและแวะซื้อขนมปังที่ร้านของป้าข้างสะพานไม้", 25),
        ("ເດັກນ້ອຍຄົນໜຶ່ງຍ່າງໄປໂຮງຮຽນທຸກເຊົ້າພ້ອມກັບໝາສີນ້ຳຕານແລະແວ່ຊື້ເຂົ້າຈີ່ຢູ່ຮ້ານຂອງປ້າຂ້າງຂົວໄມ້", 25),
        ("ក្មេងប្រុសម្នាក់ដើរទៅសាលារៀនរាល់ព្រឹកជាមួយឆ្កែពណ៌ត្នោតហើយឈប់ទិញនំប៉័ងនៅហាងក្បែរស្ពានឈើចាស់មួយ", 25),
        ("ကောင်လေးတစ်ယောက်သည်မနက်တိုင်းခွေးညိုလေးနှင့်အတူကျောင်းသို့လမ်းလျှောက်သွားပြီးတံတားဘေးဆိုင်တွင်မုန့်ဝယ်သည်", 25),
        ("བུ་ཆུང་ཞིག་ཞོགས་པ་རེ་རེར་ཁྱི་དང་མཉམ་དུ་སློབ་གྲྭར་འགྲོ་ཞིང་ལམ་དུ་བག་ལེབ་ཉོས།", 25),
        ("いつもありがとうございます、あしたのあさはやくえきまえのパンやさんでまちあわせましょうね", 14),
    ],
)
def test_scripts_without_spaces_match_but_not_by_a_few_words(text, commonplace):
    glued = text[-3:] + text + text[:2]
    assert overlaps([glued, text[:commonplace] + FILLER], [text]) == [True, False]


def test_part_of_a_long_item_without_spaces_matches():
    text = "".join(np.random.default_rng(0).choice(list("กขคงจชดตทนบปมยรลวสหอาเ"), 300))
    assert overlaps([text[100:139], text[100:138]], [text]) == [True, False]


def test_every_field_is_matched_whole():
    random = np.random.default_rng(0)
    prompt, reply, solution = sentence(random, 15), "It will.", sentence(random, 5000)
    texts = [prompt, solution[-100:], reply, f"{prompt[-24:]} {solution[:24]}"]
    assert on_pages(texts, [row(reply, prompt, solution)]) == [True, True, False, False]


def test_a_long_chat_is_one_row_however_many_replies_it_has():
    random = np.random.default_rng(0)
    turns = [sentence(random, 12) + "?" for _ in range(240)]
    assert all(on_pages(turns, [row(reply, *(turn for turn in turns if turn != reply)) for reply in turns[1::2]]))


@pytest.mark.parametrize(
    "labels", [("A.", "B.", "C."), ("(a)", "(b)", "(c)"), ("1)", "2)", "3)"), ("i.", "ii.", "iii.")]
)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_a_quiz_matches_whatever_its_labels_and_order(labels, order):
    question, options = "Which is a bird?", ["a sleeping otter", "the grey heron", "some young salmon"]
    quiz = question + "".join(f"\n{label} {options[index]}" for label, index in zip(labels, order, strict=True))
    item = f"Question: {question}\nAnswer: {options[1]}"
    assert on_pages([quiz, question, options[1]], [row(item, question, "nature", *options)]) == [True, False, False]


def test_options_inside_the_query_may_be_lettered_otherwise():
    query = "Question: Where do owls sleep?\nChoices:\nA. hollow trees\nB. railway stations\nC. ponds\nAnswer:"
    quiz = "Where do owls sleep? 1) hollow trees 2) railway stations 3) ponds"
    assert on_pages([quiz], [row(f"{query} hollow trees", query, "A", "B", "C")]) == [True]


@pytest.mark.parametrize("label", ["Question: ", "Q: ", "SEA BIRDS: ", f"{RUN}\nQuestion: ", f"{RUN}\n"])
def test_a_question_matches_alone(label):
    question = "Which island do the puffins leave every September?"
    item = row(f"{label}{question}\nAnswer: Skomer", label + question, "Skomer")
    assert on_pages([question, question.replace("puffins", "gulls"), "Skomer"], [item]) == [True, False, False]


def test_a_whole_short_item_matches_but_a_commonplace_does_not():
    items = ["The highest mountain in Wales is Snowdon", "Snow is cold", "What did he say?", "Thank you very much."]
    assert on_pages(items, items) == [True, False, False, False]


def test_very_short_items_match_as_a_list_or_as_a_page_of_their_own():
    items = ["Oslo is in Norway", "Lima is in Peru", "Graz is in Austria"]
    assert on_pages([". ".join(items), ". ".join(items[:2] * 3)], items) == [True, False]
    assert overlaps([items[0] + ".", "Snow is cold"], [*items, "Snow is cold"]) == [True, False]


def test_a_stock_question_matches_only_with_its_options():
    question, answers = "Which of the following statements is most accurate?", WORDS[:6]
    items = [row(f"{question} {answer}", question, answer) for answer in answers]
    assert on_pages([question, f"{question}\nA. {answers[2]}"], items) == [False, True]


def test_symbolic_items_match_but_their_instruction_does_not():
    random = np.random.default_rng(0)
    instruction = "Write down the brackets that are needed to close all those that are still open here.\nInput:"
    inputs = [" ".join(random.choice(list("()[]{}<>"), size)) for size in [*[8] * 150, 40, 8]]
    items = [f"{instruction} {brackets}\nOutput: )" for brackets in inputs]
    texts = [*items[:-1], inputs[-2].replace(" ", ""), items[-1], instruction, "f(g(x[0]), {k: [v]}); }}}}"]
    assert on_pages(texts, items[:-1]) == [True] * 152 + [False] * 3


def test_arithmetic_matches_but_not_a_table_of_its_digits():
    items = ["((7 - 2) * (9 + 4)) / 5 = 13", "48213 + 90177 = 138390", "2 + 2 = 4"]
    texts = [items[0].replace(" ", ""), *items[1:], "7 2 9 4 5 13", "| 7 | 2 | 9 | 4 | 5 | 13 |"]
    assert on_pages(texts, items) == [True, True, False, False, False]


@pytest.mark.parametrize(
    "text",
    [
        " ".join(map(str, range(40))),
        " | ".join(map(str, range(40))),
        "( [ { < " * 20,
        "a b " * 20,
        "0 1 1 0 1 0 0 " * 9,
    ],
)
def test_counting_and_repeats_are_no_evidence(text):
    assert overlaps([text], [text]) == [False]


def test_a_shared_instruction_is_no_evidence_but_a_shared_passage_is():
    random = np.random.default_rng(0)
    passage, questions = sentence(random, 80), [sentence(random, 20) for _ in range(300)]
    avoid = [f"{RUN}: {text}" for text in questions[:150]] + [f"{passage} {text}" for text in questions[150:]]
    assert overlaps([RUN, questions[0], passage[100:200]], avoid) == [False, True, True]


def test_what_one_row_repeats_is_no_instruction():
    random = np.random.default_rng(0)
    assert overlaps([RUN], [" ".join(f"{RUN} {sentence(random, 9)}" for _ in range(120))]) == [True]


def test_shared_runs_belong_to_their_rows():
    hashes, ends = ngram_hashes([f"{RUN} more", "", row("short", RUN), RUN])
    assert ends.tolist() == [2, 2, 3, 4] and hashes[1] != hashes[0] == hashes[2] == hashes[3]


@pytest.mark.parametrize("avoid", [[], [""], [RUN, "Oslo is in Norway"]])
def test_saved_runs_load_unchanged(tmp_path, avoid):
    runs = hash_benchmark(avoid)
    save_hashes(tmp_path / "runs.npy", runs)
    loaded = load_hashes(tmp_path / "runs.npy")
    assert all(np.array_equal(*pair) for sets in zip(runs, loaded, strict=True) for pair in zip(*sets, strict=True))
    texts = pa.array(["", RUN, "㌖" * 50, "\U0010ffff"], pa.large_string())
    assert overlapping(texts, loaded).tolist() == [False, RUN in avoid, False, False]


@pytest.mark.parametrize("seed", range(8))
def test_overlaps_match_the_plain_version(seed):
    random = np.random.default_rng(seed)
    prose = [
        "pelican",
        "walks",
        "slowly",
        "home",
        "under",
        "amber",
        "light",
        "Élan",
        "naïve",
        "Straße",
        "слово",
        "a",
        "Answer",
        "1984",
    ]
    scripts = [prose, [*prose, *"你好山水กขคงจかがな", "น้", "ดี", "🙂"], [*"()[]{}+=*123479", "sum", "of"]]
    gaps = [" ", " ", ", ", "\n", "’", "\xa0", "。", "? ", "\u200d "]

    def spell(chosen):
        text = "".join(random.choice([word, word.upper()], p=[0.9, 0.1]) + random.choice(gaps) for word in chosen)
        return unicodedata.normalize(random.choice(["NFC", "NFD"]), text)

    rows = [[random.choice(scripts[n % 3], random.integers(1, 20)).tolist() for _ in range(3)] for n in range(60)]
    avoid = [row(spell(fields[0] + fields[1]), *map(spell, fields)) for fields in rows[:45]]
    texts = []
    for question, right, wrong in rows:
        for quoted in (question, wrong, question + right, [*question, "b", *wrong], (question + right)[2:]):
            texts.append(spell(random.choice(prose, random.integers(8)).tolist() + quoted))
    avoided = plain.collect(avoid)
    expected = [plain.overlaps(text, avoided) for text in texts]
    assert overlaps(texts, avoid) == expected and 60 < sum(expected) < 240
