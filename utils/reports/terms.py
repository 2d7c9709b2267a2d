"""What a report's words mean, for a reader who was not there."""

from collections.abc import Iterable

from veribench.utils.reports.tables import Table

ALWAYS = {
    "Cell": "One way of running a model: a framework, a precision, a device and a batch size, which b4 is short for.",
    "Round": "One fresh process that loads a cell, checks its answer and times it. Each timed call is a sample.",
    "PASS, FAIL, SKIP": "Its answer was right; it was wrong, broke or missed a limit; it could not run here.",
    "Latency, throughput": "The time of one call, and the work done in a second. A larger batch may raise both.",
}
OF_COLUMNS = {
    "Rank": (
        "Among the cells of one batch size. A cell is ahead only if the 95% interval shows it. "
        "A range gives the ranks that it may have."
    ),
    "Speed-up": "Its speed over that of the cell named under the table.",
    "Precision": "The number type that did most of the arithmetic, as the runtime reports it.",
    "Inputs": "The shapes that were timed.",
    "Median ms": "Half of the calls took less.",
    "p95 ms": "95% of all the calls took less.",
    "CV %": "How much the samples vary: their standard deviation over their mean. Over 10 is noisy.",
    "TTFT ms": "The time to the first token.",
    "prefill tokens/s": "How fast the prompt is read.",
    "Load": "Users who each keep one request going, or requests arriving in a second.",
    "good/s": "Requests a second that met the budget.",
    "Host MB": "The main memory that loading and running it added.",
    "Allocator MB": "The most GPU memory that PyTorch held.",
    "Device MB": "The GPU memory that it took.",
    "Weights MB": "The size of the model.",
    "Watts": "The whole device's mean power, idle draw included.",
    "Parity error": "How far its outputs are from the original's in fp32, relative to their size.",
    "Checked by": (
        "known answer: it solved a real task. parity: its outputs match the original's. "
        "finite only: they hold no NaN, which does not prove them right."
    ),
    "Quality": "kept or lost: the 95% interval shows the loss to be within the limit, or past it. Otherwise undecided.",
    "Loss (95%)": "Points lost against the reference on the same samples, with the interval.",
    "KL": "How far its probabilities are from the reference's. 0 is the same.",
    "WER %": "The share of words that were transcribed wrongly.",
}


def terms_in(tables: Iterable[Table]) -> list[tuple[str, str]]:
    used = {name for table in tables for name in table.header}
    return [*ALWAYS.items(), *((name, meaning) for name, meaning in OF_COLUMNS.items() if name in used)]
