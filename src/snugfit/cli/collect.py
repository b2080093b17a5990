"""`snugfit collect` keeps a model's passing answers as rows to train on."""

from dataclasses import asdict
from typing import Annotated

import typer

from snugfit.cli.arguments import JsonFlag, MaxTurns, Result, SandboxOption, ToolsOption, TrustRemoteCode
from snugfit.cli.generate import MODEL_HELP, BaseUrl, System, TopP


def collect(
    context: typer.Context,
    tasks: Annotated[str, typer.Option(metavar="FILE", help="A task file, or a Hub id with its split, as mbpp:train.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The JSONL file to add the chat rows to.")],
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP)] = None,
    samples: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the answers from this JSONL of task_id and completion.")
    ] = None,
    tools: ToolsOption = None,
    max_turns: MaxTurns = None,
    n: Annotated[int, typer.Option("-n", help="How many answers to sample for each task.")] = 1,
    keep_all: Annotated[
        bool, typer.Option("--keep-all", help="Run no tests and keep every whole answer. The rows need only a prompt.")
    ] = False,
    temperature: Annotated[float | None, typer.Option(help="By default 0, and 0.8 when -n is above 1.")] = None,
    top_p: TopP = 1.0,
    max_new_tokens: Annotated[int | None, typer.Option(help="The most tokens in an answer. By default 4096.")] = None,
    seed: Annotated[int, typer.Option(help="The random seed for sampling.")] = 0,
    system: System = None,
    limit: Annotated[int | None, typer.Option(help="Use only this many tasks, from the start.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds that an answer may run, as in `eval`.")] = None,
    base_url: BaseUrl = None,
    batch_size: Annotated[int | None, typer.Option(help="How many answers to sample at once, as in `eval`.")] = None,
    trust_remote_code: TrustRemoteCode = False,
    sandbox: SandboxOption = "auto",
    as_json: JsonFlag = False,
) -> Result:
    """Keep a model's passing answers, as chat rows to train on."""
    from snugfit.evaluating import collecting

    kept = collecting.collect(**{name: value for name, value in context.params.items() if name != "as_json"})
    dropped = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in kept.dropped.items())
    print(f"rows       {kept.rows:,} of {kept.answers:,} answers ({kept.rows / kept.answers:.1%}), in {kept.out}")
    if kept.earlier_rows:
        print(f"           {kept.earlier_rows:,} earlier rows are in that file too")
    print(f"tasks      {kept.tasks_with_rows:,} of {kept.tasks:,} have a row")
    print(f"dropped    {dropped or 'none'}")
    print(f"samples    {kept.samples}")
    return asdict(kept)
