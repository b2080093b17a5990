"""Arguments that several commands take."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from snugfit.recipe import Recipe

# A command prints for a person and returns this; `main` turns it into the output of --json.
Result = dict[str, Any]

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
RecipeWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE] [key=value]...", help="A recipe file, and overrides of its keys."),
]
MODEL_HELP = "A run folder, a model folder, a hub id, ollama:NAME, or openai:NAME with --base-url."
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="The server of an openai: or ollama: model.")]
MaxNewTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
Raw = Annotated[bool, typer.Option("--raw", help="Go on from the text as it is, without the chat template.")]
System = Annotated[str | None, typer.Option(help="A system prompt. A run's default is the one it was trained with.")]
TopP = Annotated[float, typer.Option(help="Sample from the likeliest tokens that make up this probability.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Let code that comes with the model run.")]


def split_words(words: list[str] | None) -> tuple[Path | None, list[str]]:
    """The recipe file, if one is named, and the overrides."""
    words = words or []
    for index, word in enumerate(words):
        # Path.is_file raises for a word that is too long for a file's name, as a prompt may be.
        if not re.match(r"[\w.-]*=", word) or os.path.isfile(word):  # noqa: PTH113
            return Path(word), words[:index] + words[index + 1 :]
    return None, words


def recipe_from(words: list[str] | None) -> "Recipe":
    from snugfit.recipe.importing import load_any_recipe

    return load_any_recipe(*split_words(words))
