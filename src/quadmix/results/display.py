"""Each result as lines and tables, for the terminal and for notebooks. Users' text is never read as markup."""

import io
import shlex
from functools import singledispatch
from typing import Any

from rich.console import Console

from quadmix import results
from quadmix.base.messages import listed, printable
from quadmix.base.sizes import format_size
from quadmix.results.fit import fit_parts
from quadmix.results.run import run_parts
from quadmix.results.tables import ROWS_SHOWN, Parts, figure, first_rows, table_of


def print_result(result: results.Result, **settings: Any) -> Console:
    console = Console(markup=False, emoji=False, highlight=False, **settings)
    for part in _parts(result):
        console.print(printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))
    return console


def to_html(result: results.Result) -> str:
    console = print_result(result, record=True, file=io.StringIO(), width=120, force_jupyter=False)
    return console.export_html(inline_styles=True, code_format='<pre style="white-space:pre-wrap">{code}</pre>')


def _estimate(value: float | None, error: float | None, sign: str) -> str:
    return "" if value is None else f"{value:{sign}.4f}" + ("" if error is None else f" ± {error:.4f}")


@singledispatch
def _parts(result: results.Result) -> Parts:
    raise NotImplementedError(type(result))


@_parts.register
def _run(result: results.RunResult) -> Parts:
    return run_parts(result)


@_parts.register
def _sample(result: results.SampleResult) -> Parts:
    def cells(tokens: int, total: int) -> tuple[str, str]:
        return format_size(tokens), f"{tokens / total:.1%}"

    before = sum(row.tokens_before for row in result.domains.values())
    rows = [
        (name, *cells(row.tokens_before, before), *cells(row.tokens_after, result.tokens))
        for name, row in result.domains.items()
    ]
    yield table_of("Tokens by domain", ("Domain", "Corpus", "Share", "Output", "Share"), rows)
    yield _left_out(result.duplicates)
    if targets := result.decontamination.targets:
        yield f"Left out for overlapping {listed(targets)}: {result.contaminated:,} documents"
    else:
        yield "Overlap with benchmarks was not checked. --val-set names a set to keep out."
    yield f"{result.documents:,} documents and {result.tokens:,} tokens, as {result.format}, in {result.path}"


@_parts.register
def _annotate(result: results.AnnotateResult) -> Parts:
    if domains := result.domains:
        rows = [(name, f"{count:,}", f"{count / sum(domains.values()):.1%}") for name, count in domains.items()]
        yield table_of("Documents by domain", ("Domain", "Documents", "Share"), rows)
    empty = f", of which {result.empty:,} have no text," if result.empty else ""
    yield f"{result.documents:,} documents{empty} are in {result.path}. Next:"
    yield f"quadmix run {shlex.quote(result.path)} {result.flags} -o RUN"


def _duplicate_rates(rates: results.DuplicateRates) -> Parts:
    rows = [
        (name, f"{entry['documents']:,}", f"{entry['exact']:.1%}", f"{entry['near']:.1%}")
        for name, entry in sorted(rates.domains.items(), key=lambda item: -item[1]["documents"])
    ]
    near = "Near copies" + ", estimated" * rates.near_is_estimated
    yield from first_rows("Duplicates", ("Domain", "Documents and copies", "Exact copies", near), rows)
    yield _left_out(rates)


def _left_out(duplicates: results.Duplicates) -> str:
    return f"Left out as copies (--dedup {duplicates.mode}): {duplicates.left_out:,} documents"


@_parts.register
def _inspect(result: results.InspectResult) -> Parts:
    columns = [
        (entry["name"], entry["type"], f"{entry['null_share']:.0%}", entry["distinct"] or "", entry["could_be"] or "")
        for entry in result.columns
    ]
    yield from first_rows("Columns, from the first rows", ("Column", "Type", "Null", "Distinct", "Could be"), columns)
    for entry in [entry for entry in result.columns if entry["lacking_shards"]][:ROWS_SHOWN]:
        count, example = f"{entry['lacking_shards']:,} of {result.shards:,}", entry["lacking_example"]
        yield f"{count} shards lack the column {entry['name']!r}, such as {example}."
    domains = [
        (name, f"{entry['documents']:,}", format_size(entry["tokens"]), f"{entry['share']:.1%}")
        for name, entry in sorted(result.domains.items(), key=lambda item: -item[1]["tokens"])
    ]
    yield from first_rows("Domains", ("Domain", "Documents", "Tokens", "Share"), domains)
    yield from _duplicate_rates(result.duplicates)
    scores = [
        (
            name + ":low" * (entry["better"] == "low"),
            *(figure(entry["percentiles"][percentile], ".3g") for percentile in ("1", "50", "99")),
            figure(entry["largest_tie"], ".0%"),
            f"{entry['missing']:,}",
        )
        for name, entry in result.scores.items()
    ]
    yield from first_rows("Scores", ("Score", "1%", "Median", "99%", "Largest tie", "Missing"), scores)
    yield f"Shards: {result.shards:,}. Documents: {result.documents:,}. Tokens: {result.tokens:,}."
    if not scores:
        yield "No score column was named or found, so a recipe can only weigh domains. Give one with --quality."
    if result.flags:
        yield f"Flags{' (a guess from the columns; add :low to a score where lower is better)' * result.guessed}:"
        yield f"  {result.flags}"


@_parts.register
def _valset(result: results.ValsetResult) -> Parts:
    def row(name: str, part: results.ItemCounts) -> list[str]:
        counts = (f"{count:,}" for count in (part.documents, part.held_out, part.tokens, part.scored_tokens))
        return [name, *counts, f"{part.scored_share:.1%}"]

    header = ["Docs", "Held out", "Tokens", "Scored", "Share"]
    groups = result.categories if list(result.categories) != list(result.tasks) else {}
    yield table_of("", ["Task", *header], [row(*task) for task in result.tasks.items()])
    yield table_of("", ["Category", *header], [*(row(*group) for group in groups.items()), row("All", result)])
    if result.get("examples"):
        yield from (*(f"{example['id']}: {example['text']}" for example in result.examples), "")
    yield f"Source: {result.source}"
    yield f"Tokenizer: {result.tokenizer}; block size {result.block_size}; {result.strategy} loss"
    yield from (f"Fault: {fault['message']}" for fault in result.faults)
    yield from (f"Wrote {path}" for path in (*result.get("files", {}).values(), result.get("card")) if path)


@_parts.register
def _score(result: results.ScoreResult) -> Parts:
    def row(name: str, part: results.Loss, sign: str) -> list[str]:
        loss = _estimate(part.get("val_loss", part.get("loss")), part.standard_error, sign)
        return [
            name,
            f"{part.documents:,}",
            loss,
            _estimate(part.bits_per_byte, part.bits_per_byte_standard_error, sign),
        ]

    for each in (*result.models, *result.differences):
        title, sign = (f"{each.model} less {each.baseline}", "+") if "baseline" in each else (each.model, "")
        rows = [row(*task, sign) for task in each.tasks.items()]
        if list(each.categories) != list(each.tasks):
            rows += [[""], *(row(*category, sign) for category in each.categories.items())]
        yield table_of(title, ["Task", "Docs", "Loss (nats)", "Bits per byte"], [*rows, [""], row("All", each, sign)])
    yield "± is one standard error. Lower is better."
    if any(difference.loss is None for difference in result.differences):
        yield "Models with different tokenizers compare only in bits per byte."


@_parts.register
def _eval(result: results.EvalResult) -> Parts:
    def row(name: str, part: results.Accuracy, sign: str) -> list[str]:
        centered = _estimate(part.centered, part.centered_standard_error, sign)
        margin = _estimate(part.margin, part.margin_standard_error, sign)
        return [name, f"{part.questions:,}", f"{part.accuracy:{sign}.4f}", centered, margin, f"{part.share:{sign}.4f}"]

    for each in (*result.models, *result.differences):
        title, sign = (f"{each.model} less {each.baseline}", "+") if "baseline" in each else (each.model, "")
        rows = [*(row(*task, sign) for task in each.tasks.items()), [""], row("Mean", each, sign)]
        yield table_of(title, ["Task", "Items", "Accuracy", "Centred", "Margin", "Share"], rows)
    yield "± is one standard error. Higher is better. Over all of CORE's tasks, the centred mean is the CORE score."


@_parts.register
def _fit(result: results.FitResult) -> Parts:
    return fit_parts(result)


@_parts.register
def _doctor(result: results.DoctorResult) -> Parts:
    yield from (f"{name + ':':<11}{found}" for name, found in result.checks.items())
    yield "This machine is ready."
