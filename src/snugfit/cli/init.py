"""`snugfit init` writes a recipe to start from, or translates another trainer's config into one."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from snugfit.cli.arguments import JsonFlag, RecipeWords, Result, split_words
from snugfit.text import shell_words

_REMEDY = "Name another recipe file, or delete that one."


def init(
    words: RecipeWords = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="Translate another trainer's config.")
    ] = None,
    as_json: JsonFlag = False,
) -> Result:
    """Write a short, commented recipe."""
    from snugfit.data.missing_sources import warn_of_missing
    from snugfit.errors import InputError
    from snugfit.files import claim_output, read_text, write_text
    from snugfit.recipe.importing import Translation, import_config
    from snugfit.recipe.resolving import read_overrides
    from snugfit.recipe.starter import write_starter

    named, overrides = split_words(words)
    path = named or Path("recipe.yaml")
    translation = import_config(source, overrides) if source else Translation(read_overrides(overrides), [])
    template, text = path.absolute().with_suffix(".jinja"), translation.template_text

    def may_replace(file: Path) -> bool:  # A recipe is the user's from the moment that it is written.
        if file == template and read_text(template) == text:
            return True
        raise InputError(f"{file} exists already. {_REMEDY}")

    with ExitStack() as claims:
        for file in [path, template] if text else [path]:
            claims.enter_context(claim_output(file, remedy=_REMEDY, is_ours=may_replace))
        write_starter(path, translation.values | ({"chat_template": str(template)} if text else {}))
        if text:
            write_text(template, text)
    warn_of_missing(translation.values)
    for status in ("translated", "not needed", "unsupported"):
        if lines := [f"  {each.key:<44} {each.detail}" for each in translation.verdicts if each.status == status]:
            print(f"{status.capitalize()}:", *lines, "", sep="\n")
    if source and not translation.trainer:
        print(f"{source} is not for Axolotl, LLaMA-Factory or TRL, so what it leaves out gets snugfit's defaults.")
    for key in ("model", "data.train"):
        if source and key not in translation.values:
            print(f"{source} does not say what `{key}` is, so the recipe has an example there.")
    print(f"Wrote {path}. Edit it, and check the data with: snugfit prepare {shell_words(path)} --show 1")
    print(f"Then run: snugfit train {shell_words(path)}")
    return {"recipe": str(path)} | ({"keys": [asdict(each) for each in translation.verdicts]} if source else {})
