"""This module defines the arguments and options that several commands take."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from snugfit.recipe import Recipe

# A command prints its result for people to read, and also returns it. With --json, `main` prints that as JSON.
Result = dict[str, Any]

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
RecipeWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE] [key=value]...", help="A recipe file, and overrides of its keys."),
]
TrustRemoteCode = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Let code that comes with the model or tasks run unisolated."),
]
ToolsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--tools",
        metavar="NAME",
        help="Let the model work as an agent, with bash, python, or your function or class as file.py:name.",
    ),
]
MaxTurns = Annotated[int | None, typer.Option(help="With tools, the most turns in an episode. By default 30.")]
SandboxOption = Annotated[
    str,
    typer.Option(
        metavar="auto|none|harbor:NAME",
        help="With none, generated code runs with your files, keys and network. NAME is a back end of Harbor's.",
    ),
]


def split_words(words: list[str] | None) -> tuple[Path | None, list[str]]:
    """Split a command's arguments into the recipe file, if one is named, and the `key=value` overrides."""
    words = words or []
    for index, word in enumerate(words):
        # Path.is_file raises for a word that is too long for a file's name, as a prompt may be.
        if not re.match(r"[\w.-]*=", word) or os.path.isfile(word):  # noqa: PTH113
            return Path(word), words[:index] + words[index + 1 :]
    return None, words


def recipe_from(words: list[str] | None) -> "Recipe":
    """Load the recipe that a command's arguments describe. The file may also be another trainer's config."""
    from snugfit.runs import load_recipe

    return load_recipe(*split_words(words))


def refuse_mistyped_paths(recipe: "Recipe", *, reads_data: bool = True) -> None:
    """Refuse a model or a data file that does not exist, without first waiting seconds for torch to load."""
    from snugfit.data.missing_sources import refuse_missing
    from snugfit.runs import as_recipe

    as_recipe(recipe)
    if reads_data:
        refuse_missing(recipe.data)
