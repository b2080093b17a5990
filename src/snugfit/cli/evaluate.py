"""`snugfit eval` scores a model on coding tasks or on given rows, and prints the scores."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from snugfit.cli.arguments import JsonFlag, MaxTurns, Result, SandboxOption, ToolsOption, TrustRemoteCode
from snugfit.cli.generate import MODEL_HELP, BaseUrl, Raw, System, TopP
from snugfit.console import note, warn
from snugfit.errors import SnugfitError
from snugfit.evaluating.score_wording import score_lines


def evaluate(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    tasks: Annotated[
        str | None, typer.Option(metavar="FILE", help="A task file or folder, a Hub id, humaneval or mbpp.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="Rows, pairs or source files to score without sampling, or a run's validation or test.",
        ),
    ] = None,
    samples: Annotated[
        str | None, typer.Option(metavar="FILE", help="Score this JSONL of task_id and completion, not a model.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compare with this model, a file of samples, or base.")
    ] = None,
    measure: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="With --data: what decides a comparison. By default loss, or margin for pairs."
        ),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="With --data: a recipe key, such as data.max_length=8192."),
    ] = None,
    tools: ToolsOption = None,
    max_turns: MaxTurns = None,
    n: Annotated[int, typer.Option("-n", help="How many answers to sample for each task, for pass@k.")] = 1,
    temperature: Annotated[float | None, typer.Option(help="By default 0, and 0.8 when -n is above 1.")] = None,
    top_p: TopP = 1.0,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The most tokens in an answer. By default 512, and more for an unfinished one.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed for sampling.")] = 0,
    system: System = None,
    raw: Raw = False,
    limit: Annotated[int | None, typer.Option(help="Score only this many tasks or rows, from the start.")] = None,
    split: Annotated[
        Literal["test", "train", "all"] | None,
        typer.Option(help="Score only the tasks with this `split`. By default a run gets the held-out ones."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            help="Seconds that an answer may run. By default 10, or 30 for MBPP, 60 for commands and 180 for kernels."
        ),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Where to save the results. By default, RUN/eval or evals/MODEL.")
    ] = None,
    base_url: BaseUrl = None,
    batch_size: Annotated[
        int | None, typer.Option(help="How many answers to sample at once. By default 32, or 4 from a server.")
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
    sandbox: SandboxOption = "auto",
    as_json: JsonFlag = False,
) -> Result:
    """Score a model by running the code that it writes, or on given answers."""
    import snugfit

    # Every option above except --json is a parameter of `snugfit.evaluate`, under the same name.
    options = {name: value for name, value in context.params.items() if name != "as_json"}
    if tasks is None:
        scores = snugfit.evaluate(options.pop("model"), data=options.pop("data"), **options)
        for label, text in scores.labelled_lines():
            print(f"{label:<20} {text}")
        return scores.as_json()
    evaluation = snugfit.evaluate(**options)
    if model:
        _refresh_report(Path(evaluation.samples).parent)
    for label, text in score_lines(evaluation, Path(tasks).name):
        print(f"{label:<10} {text}")
    return evaluation.as_json()


def _refresh_report(folder: Path) -> None:
    """If `folder` is a run's eval folder, write the run's report again so that it shows the new score."""
    if folder.name == "eval" and (folder.parent / "report.html").is_file() and (folder.parent / "run.json").is_file():
        from snugfit.reporting.page import write_report

        try:
            note(f"The score is now in {write_report([folder.parent])}")
        except SnugfitError as error:
            warn(f"The report lacks this score. {error}")
